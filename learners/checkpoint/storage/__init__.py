"""Steps as files: listing, reading, writing and removing them, on a disk or in a bucket."""
