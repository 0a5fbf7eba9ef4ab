"""What each fault cost the callers."""

from collections import Counter

from chaos.fleet import WITH_SEQUENCES

# A model that is always behind has long waits without any fault, which would hide what the fault costs.
_KINDS = {"contested": "one in a backlog"} | dict.fromkeys(WITH_SEQUENCES, "a step")


def costs_of_faults(outcomes, episodes):
    lines = []
    notable = [outcome for outcome in outcomes if outcome.error or outcome.ended_at - outcome.sent_at > 0.01]
    for fault in sorted({episode.fault for episode in episodes}):
        touched = [o for e in episodes if e.fault == fault for o in notable if e.touches(o)]
        longest = {}
        for outcome in sorted(touched, key=lambda o: o.ended_at - o.sent_at):
            longest[_KINDS.get(outcome.model, "a request")] = outcome.ended_at - outcome.sent_at
        waits = ", ".join(f"{seconds:.1f} s for {kind}" for kind, seconds in sorted(longest.items()))
        errors = Counter(f"{o.model} {o.error.partition(':')[0]}" for o in touched if o.error)
        lines.append(f"{fault:17} longest waits: {waits}   {dict(errors) or ''}")
    return "\n".join(lines)
