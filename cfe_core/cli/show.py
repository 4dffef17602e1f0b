import json
from typing import Annotated

from typer import Option

from cfe_core.cli.options import Data


def show(
    data: Data,
    as_json: Annotated[bool, Option("--json", help="A line of JSON for each pair.")] = False,
    limit: Annotated[
        int | None, Option(min=0, help="Pairs to show.", show_default="5; all with --json")
    ] = None,
) -> None:
    """Show prepared pairs as the model will see them."""
    from cfe_core.data.display import pair_record, pair_text
    from cfe_core.data.store import Store

    store = Store.open(data)
    if as_json:
        for index in range(len(store))[:limit]:
            print(json.dumps(pair_record(store, index)))
        return
    print(store)
    for index in range(len(store))[: 5 if limit is None else limit]:
        print(f"\n{pair_text(store, index)}")
