"""An HTTP/1.1 server on the gateway's own event loop. It knows nothing of models.

llhttp, through httptools, parses it. A general server would spend a task, or a change of thread, on each request,
which costs more than a small model does; and it would not show its sockets.
"""
