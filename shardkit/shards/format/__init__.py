"""The files of a dataset that shardkit writes, as docs/format.md specifies them."""
