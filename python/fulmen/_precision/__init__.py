"""Low precision: number formats, the operators on them, and the layers that use those."""
