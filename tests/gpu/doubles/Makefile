# Builds the stand-in drivers. build.sh fetches the headers and calls this.
OUT ?= ../../../target/doubles
CUDA_INCLUDE ?= /usr/local/cuda/include
# Empty for the system's own.
HIP_INCLUDE ?=

# A function that the vendor's header does not declare, exactly so, is an error.
CXXFLAGS = -std=c++17 -O1 -fPIC -pthread -Wall -Wextra -Wmissing-declarations -Werror
LDFLAGS = -shared -pthread -Wl,--version-script=exports.map,-z,nodelete,-z,defs
HIP = -D__HIP_PLATFORM_AMD__ $(addprefix -isystem ,$(HIP_INCLUDE))
DEVICE = $(patsubst %,$(OUT)/%.o,calls streams memory kernels)

all: $(addprefix $(OUT)/,libcuda.so stubs/libcuda.so libamdhip64.so cuda_api.checked hip_api.checked)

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

# Like the toolkit's stub, it has the driver's soname and functions, and each returns 34.
$(OUT)/stubs/libcuda.so: $(OUT)/libcuda.so
	@mkdir -p $(@D)
	nm --dynamic --defined-only $< | sed -n 's/.* \(cu.*\)/int \1() { return 34; }/p' |\
	    $(CC) -shared -fPIC -Wl,-soname,libcuda.so.1 -x c - -o $@

# The library declares the drivers' functions itself, so they are compared with the headers too.
$(OUT)/cuda_api.checked: CPPFLAGS = -isystem $(CUDA_INCLUDE)
$(OUT)/cuda_api.checked: HEADERS = cuda.h
$(OUT)/hip_api.checked: CPPFLAGS = $(HIP)
$(OUT)/hip_api.checked: HEADERS = hip/hip_runtime_api.h hip/hip_version.h
$(OUT)/%_api.checked: ../../../src/backend/%/api.rs api_to_c.py
	@mkdir -p $(OUT)
	python3 api_to_c.py $< $(HEADERS) > $(OUT)/$*_api.cpp
	$(CXX) $(CXXFLAGS) $(CPPFLAGS) -Wno-unused-const-variable -fsyntax-only $(OUT)/$*_api.cpp
	touch $@
