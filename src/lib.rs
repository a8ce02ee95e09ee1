//! A GPU memory pool.
