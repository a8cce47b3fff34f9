"""Export conformance vectors, or grade another stack's answers to them."""

import json
import sys
from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    export = actions.add_parser("export", help="write the questions, with simmesh's answers")
    export.add_argument("vectors", metavar="VECTORS", help="the JSON file to write")
    export.add_argument("--seed", type=int, default=0, metavar="N")
    grade = actions.add_parser("grade", help="grade another stack's answers")
    grade.add_argument("vectors", metavar="VECTORS", help="the file that export wrote")
    grade.add_argument("answers", metavar="ANSWERS", help="a JSON file of answers, by case id")
    grade.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    for action in (export, grade):
        kinds = "layout, reshard, routing, moe or gate; may be repeated"
        action.add_argument("--only", action="append", default=[], metavar="KIND", help=kinds)


def run(args: Namespace) -> int:
    return _export(args) if args.action == "export" else _grade(args)


def _export(args: Namespace) -> int:
    from simmesh.conformance import make_vectors
    from simmesh.formats.output import write_output

    vectors = make_vectors(args.seed, args.only)
    write_output(args.vectors, json.dumps(vectors) + "\n")
    print(f"wrote {len(vectors['cases'])} cases to {args.vectors}")
    return 0


def _grade(args: Namespace) -> int:
    from simmesh.conformance import grade_answers

    findings = grade_answers(args.vectors, args.answers, args.only)
    failed = [finding for finding in findings if not finding.ok]
    if args.json:
        first = failed[0].name if failed else None
        cases = [finding.to_json() for finding in findings]
        json.dump({"format": 1, "ok": not failed, "first": first, "cases": cases}, sys.stdout)
        print()
    else:
        from rich.console import Console

        from simmesh.show.findings import print_grades

        print_grades(findings, Console())
    return 1 if failed else 0
