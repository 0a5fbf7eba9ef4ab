"""Which models a worker keeps in memory, and which worker loads one."""
