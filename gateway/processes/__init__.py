"""A gateway of several processes on one set of ports. A gateway of one uses nothing here.

The parent listens, deals out the connections, and keeps what must outlive a process: the keys, the shared-memory
regions and the metrics. Each process is a member of the fleet, as any gateway is, and their limits are counted in
shared memory. Only one, the primary, forwards what comes over NATS and runs jobs, so their order stays as it is.
"""
