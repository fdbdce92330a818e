"""Another name for `fulmen.dtypes`."""

from fulmen.dtypes import *  # noqa: F403
