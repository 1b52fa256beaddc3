"""Time real modules, devices and links."""
