"""What each fault cost the callers."""

from collections import Counter

from chaos.fleet import WITH_SEQUENCES


def costs_of_faults(outcomes, episodes):
    lines = []
    notable = [outcome for outcome in outcomes if outcome.error or outcome.ended_at - outcome.sent_at > 0.01]
    for fault in sorted({episode.fault for episode in episodes}):
        touched = [o for e in episodes if e.fault == fault for o in notable if e.touches(o)]
        waits = [
            max((o.ended_at - o.sent_at for o in touched if (o.model in WITH_SEQUENCES) == is_step), default=0.01)
            for is_step in (False, True)
        ]
        errors = Counter(f"{o.model} {o.error.partition(':')[0]}" for o in touched if o.error)
        lines.append(f"{fault:17} longest wait {waits[0]:.1f} s, for a step {waits[1]:.1f} s   {dict(errors) or ''}")
    return "\n".join(lines)
