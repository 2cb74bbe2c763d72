"""`gpuctl top`. It draws plain lines, because laying out tables or widgets at every update costs too much CPU."""
