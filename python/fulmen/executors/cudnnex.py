"""cuDNN's attention."""

from fulmen._executors import cudnn as cudnn_ex

__all__ = ["cudnn_ex"]
