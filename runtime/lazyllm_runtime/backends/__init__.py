"""The back ends: what runs the layers. base.py has the interface, and choice.py opens one."""
