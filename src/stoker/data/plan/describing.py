"""Lines for `Loader.explain` on tokens, packing and mixing."""

from stoker.data.plan.order import layout_of, length_of, schedule_of
from stoker.data.sequences.figures import describe, figures_of
from stoker.data.sequences.streams import PackStream
from stoker.data.sequences.token_cache import token_caches
from stoker.data.spec.orders import is_endless
from stoker.data.spec.recipe import Map, Mixed, Packed, Recipe
from stoker.data.spec.steps import ENDLESS


def describe_sequences(recipe: Recipe, key: int) -> list[str]:
    """Return what the epoch with this key mixes, packs and tokenises."""
    lines = list[str]()
    for each in recipe.nested():
        if isinstance(each.source, Mixed):
            lines += _describe_mix(each.source)
        elif isinstance(each.source, Packed):
            layout = layout_of(each.source)
            lines += describe(layout, figures_of(layout, key))
        lines += [step.describe() for step in each.steps if isinstance(step, PackStream)]
    if any(isinstance(each.source, Packed) and not each.source.packing.is_bucket for each in recipe.nested()):
        functions = (step.function for _, steps in recipe.paths() for step in steps if isinstance(step, Map))
        ends = [function._ends_documents for function in functions if hasattr(function, "_ends_documents")]
        if ends and not any(ends):
            lines.append("No token ends a document, so a model cannot learn to stop. Pass eos= to Tokenize.")
    return lines + [cache.describe() for cache in token_caches(recipe)]


def _describe_mix(mixed: Mixed) -> list[str]:
    schedule, ending = schedule_of(mixed), "every part has" if mixed.until == "all" else "the first part has"
    lines = [f"Mixing by {mixed.by}, {'without end' if is_endless(Recipe(mixed)) else f'until {ending} run out'}:"]
    length = ENDLESS if Recipe(mixed).is_stream else length_of(Recipe(mixed))
    for number, (part, weight) in enumerate(zip(mixed.parts, mixed.weights, strict=True)):
        line = f"  Part {number} has {schedule.quotas[number] / schedule.period:.1%} of the samples"
        line += f" and {weight / sum(mixed.weights):.1%} of the tokens" * (mixed.by == "tokens")
        if length < ENDLESS and 0 < (own := length_of(part)) < ENDLESS:
            drawn = int(schedule.counts(length)[number])
            line += f": an epoch draws {drawn:,} of its {own:,}, which is {drawn / own:.2f} passes"
        lines.append(f"{line}.")
    return lines
