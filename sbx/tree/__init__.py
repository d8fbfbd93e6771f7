"""Reading, writing and watching a tree of files. The guest runs this too, so it needs no other package."""
