// A stand-in for the two exceptions that the shim takes from PyTorch.
#pragma once
#include <stdexcept>

namespace c10 {
struct Error : std::runtime_error {
  using runtime_error::runtime_error;
};
struct OutOfMemoryError : Error {
  using Error::Error;
};
}  // namespace c10

#define C10_THROW_ERROR(type, text) throw c10::type(text)
