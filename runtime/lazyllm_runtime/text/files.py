"""These have moved to `lazyllm_runtime.files`."""

from lazyllm_runtime.files import *  # noqa: F403
