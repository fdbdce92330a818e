"""Another name for `fulmen.devices`."""

from fulmen.devices import *  # noqa: F403
