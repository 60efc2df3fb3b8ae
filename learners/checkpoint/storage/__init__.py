"""Lists, reads, writes and removes the folders of checkpoint steps, on a disk or in a bucket."""
