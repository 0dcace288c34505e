"""Time monitrain and its peers, taking turns, and print the tables of docs/performance.md.

python -m benchmarks [--data FASHION_MNIST_DIR] [--rounds 3] [--only NAME] [--who NAME] [TABLE ...]
"""

import argparse
import collections
import importlib.util
import statistics

from benchmarks.tables import TABLES, in_own_process


def takes_part(who: str, workload: str) -> bool:
    if who.startswith("tensorpack"):
        return importlib.util.find_spec("tensorpack") is not None
    return not (workload == "cnn" and "XLA" in who)  # Ten times slower, and minutes to time.


def run(table: str, options: argparse.Namespace) -> None:
    unit, scale, workloads, contenders = TABLES[table]
    workloads = [name for name in workloads if name in (options.only or workloads)]
    whose = [who for who in contenders if who in (options.who or contenders)]
    samples = collections.defaultdict(list)
    for name in workloads:
        for who in whose * options.rounds:
            if takes_part(who, name):
                samples[who, name].append(in_own_process(table, who, name, options.data))
    medians = {key: statistics.median(values) for key, values in samples.items()}

    def cell(who: str, name: str) -> str:
        if (who, name) not in medians:
            return "-"
        value, stock = medians[who, name], medians.get(("stock", name))
        ratio = f" ({stock / value:.2f}x)" if stock and who != "stock" else ""
        return f"{value * scale:,.0f}{ratio}"

    rows = [[f"{table}: {unit}", *workloads]]
    rows += [[who, *(cell(who, name) for name in workloads)] for who in whose]
    header, *body = rows if len(whose) > len(workloads) else zip(*rows, strict=True)
    for row in (header, ["---"] * len(header), *body):
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--data", help="a directory of Fashion-MNIST; random images by default")
    parser.add_argument("--rounds", type=int, default=3, help="how many to take the median of")
    parser.add_argument("--only", action="append", help="time only this workload")
    parser.add_argument("--who", action="append", help="time only this contender")
    options = parser.parse_args()
    for table in options.tables or TABLES:
        run(table, options)


if __name__ == "__main__":
    main()
