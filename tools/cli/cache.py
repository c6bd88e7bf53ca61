import click


@click.command("cache")
@click.option("--clear", "clears", is_flag=True, help="Empty it.")
def command(clears: bool) -> None:
    """Show where the cache is, and how large.

    It holds models that were captured without weights, the results of schedule searches, and the
    compiled simulator. Emptying it costs only time.
    """
    from npucc.quantities import size
    from npucc.tools.run.cache import store

    if clears:
        store.clear()
    usage = store.usage()
    rows = {"Folder": str(store.folder())}
    for name, (count, size_bytes) in usage.items():
        rows[name.capitalize()] = f"{size(size_bytes)} in {count:,} file{'s' * (count != 1)}"
    total = size(sum(size_bytes for _, size_bytes in usage.values()))
    rows["Total"] = f"{total}; all but the simulator are kept below {size(store.MAX_BYTES)}"
    for label, text in rows.items():
        click.echo(f"{label:<11}{text}")
