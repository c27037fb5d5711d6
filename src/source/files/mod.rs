//! Load balancers from a directory of files.
