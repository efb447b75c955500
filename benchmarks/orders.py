"""What became of each order of the recovery soak, by the records of the bank, the books and the mail."""

from collections.abc import Callable
from dataclasses import dataclass, field

from examples.rig.wire import Reply

ENDS = PAID, NEITHER, STUCK = "paid and booked", "neither paid nor booked", "in `list --stuck`"


@dataclass
class Order:
    reply: Reply
    """The last that its client got."""
    is_listed: bool
    payments: set[str] = field(default_factory=set)
    """Their keys."""
    entries: list[int] = field(default_factory=list)
    voids: list[int] = field(default_factory=list)
    mails: int = 0
    met_trouble: bool = False

    @property
    def end(self) -> str | None:
        if self.is_listed:
            return STUCK
        return {(1, 1): PAID, (0, 0): NEITHER}.get((len(self.payments), len(self.entries) - len(self.voids)))

    @property
    def has_a_double_effect(self) -> bool:
        return max(len(self.payments), len(self.entries), len(self.voids), self.mails) > 1

    @property
    def was_told_the_truth(self) -> bool:
        if self.end == PAID:
            return self.reply.text == f"entry {self.entries[0]}"
        if self.end == NEITHER:
            return "has been undone" in self.reply.text
        return not self.reply.text.startswith("entry") and "has been undone" not in self.reply.text


def orders_of(
    endings: dict[str, Reply], lines: Callable[[str], list[str]], books: list[tuple[str, int, int]], listed: set[str]
) -> list[Order]:
    orders = {tag: Order(reply, tag in listed) for tag, reply in endings.items()}
    for tag, key in map(str.split, lines("bank")):
        orders[tag].payments.add(key)
    for tag, id, amount in books:
        (orders[tag].entries if amount > 0 else orders[tag].voids).append(id)
    for tag in lines("mail"):
        orders[tag].mails += 1
    for line in lines("troubles"):
        orders[line.split()[0]].met_trouble = True
    return list(orders.values())


def faults_in(orders: list[Order], *, with_mail: bool) -> dict[str, int]:
    """Each count must be 0."""
    faults: dict[str, Callable[[Order], bool]] = {
        "half done, and not listed": lambda order: order.end is None,
        "with a double effect": lambda order: order.has_a_double_effect,
        "paid and voided": lambda order: bool(order.payments and order.voids),
        "that failed with no trouble at the bank": lambda order: order.end != PAID and not order.met_trouble,
        "whose last reply is wrong": lambda order: not order.was_told_the_truth,
    }
    if with_mail:
        faults["with a mail too few or too many"] = lambda order: order.mails != (order.end == PAID)
    return {name: sum(map(has_it, orders)) for name, has_it in faults.items()}
