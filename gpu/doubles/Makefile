# Builds the stand-in drivers. build.sh fetches the headers and calls this.
OUT ?= ../../target/doubles
CUDA_INCLUDE ?= /usr/local/cuda/include
# Empty for the system's own.
HIP_INCLUDE ?=

# A function that the vendor's header does not declare, exactly so, is an error.
CXXFLAGS = -std=c++17 -O1 -fPIC -pthread -Wall -Wextra -Wmissing-declarations -Werror
LDFLAGS = -shared -pthread -Wl,--version-script=exports.map,-z,nodelete,-z,defs
HIP = -D__HIP_PLATFORM_AMD__ $(addprefix -isystem ,$(HIP_INCLUDE))
DEVICE = $(patsubst %,$(OUT)/%.o,calls streams memory kernels)

all: $(OUT)/libcuda.so $(OUT)/libamdhip64.so $(OUT)/hip_api.checked

$(OUT)/cuda.o: CPPFLAGS = -isystem $(CUDA_INCLUDE)
$(OUT)/hip.o: CPPFLAGS = $(HIP)
$(OUT)/%.o: %.cpp device.hpp
	@mkdir -p $(OUT)
	$(CXX) $(CXXFLAGS) $(CPPFLAGS) -c $< -o $@

$(OUT)/libcuda.so: $(OUT)/cuda.o $(DEVICE)
	$(CXX) $(LDFLAGS) -Wl,-soname,libcuda.so.1 $^ -o $@
	ln -sf libcuda.so $@.1

$(OUT)/libamdhip64.so: $(OUT)/hip.o $(DEVICE)
	$(CXX) $(LDFLAGS) -Wl,-soname,libamdhip64.so.6 $^ -o $@
	ln -sf libamdhip64.so $@.6

# The library declares HIP's functions itself, so they are compared with the header too.
$(OUT)/hip_api.checked: ../../src/backend/hip/api.rs hip_api_to_c.py
	@mkdir -p $(OUT)
	python3 hip_api_to_c.py $< > $(OUT)/hip_api.cpp
	$(CXX) $(CXXFLAGS) $(HIP) -Wno-unused-const-variable -fsyntax-only $(OUT)/hip_api.cpp
	touch $@
