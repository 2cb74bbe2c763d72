"""Drawing what gpuctl reports. Users' text goes in only through `cell`."""
