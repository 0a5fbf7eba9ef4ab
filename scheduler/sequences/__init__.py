"""Routes each sequence's steps to the instance that owns it. See docs/reference/sequences.md.

1. The leader reads the model's queue in order. A step stays there until it has been applied, so a successor only has
   to read the queue again.
2. One atomic script in Redis alone gives and frees slots. It decides about any step but the usual one, which follows
   an applied step of the same producer and keeps that one's slot.
3. It sends the step to the owner with the sequence's generation, a random token that changes at each start and move.
4. The owner saves the step's number, state and answer before it answers. A commit with an old generation changes
   nothing, which fences off a paused owner. A replaced router is fenced off in the same way.
5. A later transaction confirms many applied steps at once, and only then are they acknowledged.
6. Deadlines are a sorted set on Redis's clock, so nothing scans or polls. Each key expires ten minutes after its
   deadline, so that Redis empties even if no router runs.
"""
