"""Whether a recorder on this thread needs to see each kernel as one op.

Native kernels are ops anyway. The reference's and the meta device's are Python functions, which
it would see only in pieces.
"""

import threading


class _Recording(threading.local):
    is_on = False


recording = _Recording()
