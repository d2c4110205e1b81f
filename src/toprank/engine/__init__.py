"""The write path and the read path, over any store and any index. `engine.Engine` wires the packages."""
