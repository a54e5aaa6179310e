"""The results of `stoker inspect`, as text and as a page."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.report.page import render
from stoker.report.terminal import visible

_IN_TEXT, _ON_PAGE, _CLASSES_IN_TEXT, _USAGE_IN_TEXT = 5, 200, 20, 12
_IMBALANCE = 10


class Row(NamedTuple):
    """One sample of a contact sheet, with its pictures before and after augmentation as data URLs."""

    name: str
    label: str
    before: str
    after: list[str]
    key: list[tuple[str, str]]  # the name and the colour of each class that is drawn


class ContactSheet(NamedTuple):
    """Some training images, and a description of the augmentation that they are shown with."""

    augmentation: str
    is_small: bool
    rows: list[Row]
    has_targets: bool
    is_users: bool  # the augmentation is the user's own pipeline


class Problem(NamedTuple):
    """Something wrong with the data, its remedy, and the samples or files that it concerns."""

    title: str
    remedy: str
    examples: list[str]


def _count(number: int, thing: str, plural: str = "s") -> str:
    return f"{number:,} {thing}{plural * (number != 1)}"


def _group(group: list[dict[str, Any]], classes: bool = False) -> str:
    shown = (f"{each['sample']} ({each['class']})" if classes else each["sample"] for each in group[:4])
    return " = ".join(shown) + (f" and {len(group) - 4:,} more" if len(group) > 4 else "")


def has_targets(result: dict[str, Any]) -> bool:
    """Whether the inspected data has boxes, masks or keypoints."""
    return any("targets" in split for split in result["splits"].values())


def _by_kind(problems: list[dict[str, Any]]) -> Iterator[Problem]:
    """Yield the problems of annotations, with those of one kind together."""
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for each in problems:
        groups.setdefault((each["kind"], "" if each["is_fault"] else each["outcome"]), []).append(each)
    for (kind, outcome), group in groups.items():
        examples = []
        for each in group:
            sample = each["sample"] and each["sample"] not in each["detail"] and f"{each['sample']}: "
            examples.append((sample or "") + each["detail"] + ("" if outcome else f". {each['outcome']}"))
        remedy = f"Mended in loading: {outcome}." if outcome else 'Its sample is an error, unless on_error="skip".'
        yield Problem(f"{len(group):,} x {kind}.", remedy, examples)


def problems_of(result: dict[str, Any]) -> Iterator[Problem]:
    """Yield the problems in an inspection's result, such as unreadable samples, duplicates and leaks."""
    splits = result["splits"]
    if doubts := result["warnings"]:
        title = f"{_count(len(doubts), 'doubt')} about how the data is read."
        yield Problem(title, "Each names the flag that settles it.", doubts)
    if cut := [split["cut_short"] for split in splits.values() if split["cut_short"]]:
        yield Problem("Reading stopped at a damaged file.", "The figures leave out what follows it.", cut)
    of_targets = [each for split in splits.values() for each in split.get("targets", {}).get("problems", ())]
    yield from _by_kind([each for each in of_targets if each["is_fault"]])
    told = {each["sample"] for each in of_targets if each["is_fault"]}
    unreadable = (each for split in splits.values() for each in split["unreadable"] if each["sample"] not in told)
    if bad := [f"{each['sample']}: {each['problem']}" for each in unreadable]:
        skipper = 'Loader(on_error="skip")' if has_targets(result) else "stoker train"
        remedy = f"{skipper} skips them, unless they are more than 10 and more than 1% of a split."
        yield Problem(f"{_count(len(bad), 'sample')} cannot be read.", remedy, bad)
    yield from _by_kind([each for each in of_targets if not each["is_fault"]])
    for name in list(splits)[1:]:
        groups = (
            [[each for each in group if each["split"] == s] for s in ("train", name)] for group in result["leaks"]
        )
        if pairs := [_group([each, *trained]) for trained, leaked in groups for each in leaked]:
            title = f"The training split also holds {_count(len(pairs), f'{name} sample')}."
            yield Problem(title, "That flatters the model. Keep each in one split only.", pairs)
    if groups_within := result["duplicates"]:
        extra = sum(len(group) - 1 for group in groups_within)
        title = f"{_count(extra, 'sample')} repeat{'s' * (extra == 1)} another of the same split."
        yield Problem(title, "Remove the copies, above all before holding any out.", list(map(_group, groups_within)))
    every = (*result["duplicates"], *result["leaks"])
    if torn := [group for group in every if len({each["class"] for each in group} - {None}) > 1]:
        title = f"Equal samples have different labels, in {_count(len(torn), 'group')}."
        yield Problem(title, "Decide on one label for each.", [_group(group, classes=True) for group in torn])
    if kinds := list(result["passed_over"].values()):
        title = f"Passed over: {_count(sum(kind['count'] for kind in kinds), 'file')} of no image format."
        examples = [kind["example"] + f" and {kind['count'] - 1:,} like it" * (kind["count"] > 1) for kind in kinds]
        yield Problem(title, "Unpack or convert any that hold samples.", examples)
    for name, split in splits.items():
        counts = split["class_counts"]
        if absent := [label for label, count in counts.items() if not count]:
            title = f"The {name} split has no sample of {_count(len(absent), 'class', 'es')}."
            yield Problem(title, "Add some, or check the names of the classes.", absent)
        present = sorted((count, label) for label, count in counts.items() if count)
        if name == "train" and "targets" not in split and present and present[-1][0] >= _IMBALANCE * present[0][0]:
            ends = [f"{label}: {count:,}" for count, label in (present[-1], present[0])]
            title = (
                f"The largest training class has {present[-1][0] // present[0][0]:,} times the samples of the smallest."
            )
            yield Problem(title, 'Consider sample("balanced").', ends)


def headline(result: dict[str, Any]) -> str:
    """Return the opening sentence: how many samples and classes there are, and in which layout."""
    splits, classes = result["splits"].values(), result["classes"]
    thing = "image" if any(split["images"] for split in splits) else "sample"
    of = f" in {_count(len(classes), 'class', 'es')}" if classes else ""
    return f"{_count(sum(split['samples'] for split in splits), thing)}{of}; the layout is {result['layout']}."


def facts_of(split: dict[str, Any]) -> dict[str, str]:
    """Return the rows of the table about one split."""

    def several(counts: dict[str, int]) -> str:
        listed = ", ".join(f"{kind} ({count:,})" for kind, count in list(counts.items())[:6])
        return next(iter(counts)) if len(counts) == 1 else listed + ", ..." * (len(counts) > 6)

    facts = {"samples": f"{split['samples']:,}"}
    facts |= _token_facts(split["tokens"]) if "tokens" in split else {}
    if not (images := split["images"]):
        return facts | {f"field {field}": several(kinds) for field, kinds in split["fields"].items()}
    spread = "; ".join("{0} {min:,} to {max:,}, median {median:,}".format(s, **images[s]) for s in ("height", "width"))
    return (
        facts
        | {
            "size": several(images["sizes"]) if images["distinct_sizes"] <= 3 else spread,
            "formats": several(images["formats"]),
            "mean": str(images["mean"]),
            "deviation": str(images["std"]),
        }
        | _target_facts(split.get("targets"))
    )


def _target_facts(targets: dict[str, Any] | None) -> dict[str, str]:
    if targets and targets["objects"] is not None:
        empty = _count(targets["without_objects"], "image")
        return {"objects": f"{targets['objects']:,}, at most {targets['most_objects']:,} in an image; {empty} without"}
    if not (targets and targets["pixels"]):
        return {}
    total, largest = sum(targets["pixels"].values()), sorted(targets["pixels"].items(), key=lambda item: -item[1])
    shares = ", ".join(f"{name} ({count / total:.1%})" for name, count in largest[:6])
    return {"mask pixels": shares + ", ..." * (len(largest) > 6)}


def counted(result: dict[str, Any]) -> str:
    """Return what the table of classes counts, if that is not samples."""
    targets = next((split["targets"] for split in result["splits"].values() if "targets" in split), None)
    return "" if targets is None else " (masks that show it)" if targets["objects"] is None else " (objects)"


def _token_facts(tokens: dict[str, Any]) -> dict[str, str]:
    total, length, padding = tokens["tokens"], tokens["length"], tokens["padding"]
    facts = {
        "tokens": f"{total:,} in {_count(tokens['documents'], 'document')}"
        + f"; {tokens['empty']:,} more are empty" * bool(tokens["empty"]),
        "lengths": "{min:,} to {max:,}, median {median:,}".format(**tokens["lengths"]),
        f"over {length:,}": f"{_count(tokens['longer'], 'document')}; cutting them would lose "
        f"{tokens['lost_by_cutting'] / max(1, total):.1%} of the tokens",
        "padding": f"{padding['fixed']:.1%} if each is padded to {length:,}; {padding['bucket']:.1%} with bucket, "
        f"{padding['best_fit']:.1%} with best_fit, {padding['concat']:.1%} with concat",
    }
    shares = ", ".join(f"{each / max(1, total):.1%}" for each in tokens["by_source"])
    return facts | ({"sources' shares": shares} if len(tokens["by_source"]) > 1 else {})


def class_table(result: dict[str, Any]) -> dict[str, list[int]]:
    """Return each class's number of samples in each split."""
    counts = [split["class_counts"] for split in result["splits"].values()]
    return {label: [each.get(label, 0) for each in counts] for own in counts for label in own}


def account_of(result: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Return the files, folders and columns that were used, and those that were not."""
    titles = {"Used": True, "Not used": False}
    top = os.path.join(result["data"][0], "") if len(result["data"]) == 1 else "\0"
    usage = [each | {name: each[name].replace(top, "") for name in ("what", "why")} for each in result["usage"]]
    groups = {title: [each for each in usage if each["used"] is used] for title, used in titles.items()}
    return {title: entries for title, entries in groups.items() if entries}


def text_of(result: dict[str, Any]) -> str:
    """Return an inspection's result as text for the terminal."""
    lines = [headline(result)]
    for name, split in result["splits"].items():
        facts = facts_of(split)
        width = max(map(len, facts))
        lines += ["", name, *(f"  {key:<{width}}  {value}" for key, value in facts.items())]
    if rows := list(class_table(result).items()):
        lines += ["", "".join(f"{name:>9}" for name in result["splits"]) + f"  class{counted(result)}"]
        lines += ["".join(f"{n:>9,}" for n in counts) + f"  {label}" for label, counts in rows[:_CLASSES_IN_TEXT]]
        lines += _rest(len(rows) - _CLASSES_IN_TEXT)
    for title, entries in account_of(result).items():
        lines += ["", title, *(f"  {each['what']}: {each['why']}" for each in entries[:_USAGE_IN_TEXT])]
        lines += _rest(len(entries) - _USAGE_IN_TEXT)
    for problem in (problems := list(problems_of(result))):
        lines += ["", f"{problem.title} {problem.remedy}", *(f"  {each}" for each in problem.examples[:_IN_TEXT])]
        lines += _rest(len(problem.examples) - _IN_TEXT)
    lines += [] if problems else ["", "Every sample can be read, and no two are equal."]
    return "\n".join(map(visible, lines))


def _rest(count: int) -> list[str]:
    return [f"  and {count:,} more; --json gives all"] if count > 0 else []


def page_of(result: dict[str, Any], sheet: ContactSheet | None) -> str:
    """Return an inspection's result as an HTML page."""
    table = class_table(result)
    return render(
        "inspection.html",
        result=result,
        headline=headline(result),
        facts={name: facts_of(split) for name, split in result["splits"].items()},
        classes=table,
        counted=counted(result),
        largest=max((counts[0] for counts in table.values()), default=0) or 1,
        problems=list(problems_of(result)),
        account=account_of(result),
        most=_ON_PAGE,
        sheet=sheet,
    )
