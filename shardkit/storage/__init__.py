"""Local disks and object stores: read a range, write a file."""
