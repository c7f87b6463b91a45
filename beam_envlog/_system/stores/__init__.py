"""One interface to files, and the stores behind it: the local disk, and buckets through pyarrow."""
