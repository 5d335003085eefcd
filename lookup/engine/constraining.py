"""Applies each sequence's grammar to a step."""

from lookup.engine.plan import Plan


def constrain(plan: Plan) -> None:
    """Prune what each sequence's grammar forbids from its draft, and set the masks for the nodes that are left."""
    for index, sequence in enumerate(plan.sequences):
        if (matcher := sequence.matcher) and plan.columns.draws[index]:
            draft = plan.draft(index)
            allowed = matcher.explore(draft.tokens.tolist(), draft.parents.tolist())
            plan.set_draft(index, draft.keep(sorted(allowed)))
            plan.columns.mask[index] = 1 + len(plan.masks)
            plan.masks += [matcher.mask(), *(allowed[node] for node in sorted(allowed))]
