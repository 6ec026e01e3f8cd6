"""The first host's part in an attempt: it follows each host's pulse, and passes the verdict."""

import json
import time

from shardwright.train.hosts.meeting import Card, Round
from shardwright.train.hosts.news import News, Pulse
from shardwright.train.launch import Placement
from shardwright.train.verdict import Ending, Kind, Report, Verdict, decide

_PATIENCE_AFTER_END_SECONDS = 5


def patience(placement: Placement, has_ended: bool) -> float:
    """How long a host may be silent. Once the attempt is over, there is little to wait for."""
    return min(placement.timeout, _PATIENCE_AFTER_END_SECONDS) if has_ended else placement.timeout


class Judge:
    def __init__(self, current: Round, placement: Placement, restarts: int) -> None:
        self._round, self._placement, self._restarts = current, placement, restarts
        self._pulses = dict.fromkeys(current.cards, Pulse())
        self._heard_at = dict.fromkeys(current.cards, time.monotonic())
        self._news = News()
        self.all_know_verdict = False
        """All that still answer. Until then the store must stay."""

    def publish_news(self) -> None:
        self._read_pulses()
        limit = patience(self._placement, self._news.has_ended)
        silent = [card for card in self._pulses if self._silence_of(card) > limit]
        alive = [pulse for card, pulse in self._pulses.items() if card not in silent]
        self.all_know_verdict = all(pulse.knows_verdict for pulse in alive)
        if self._news.verdict:
            return
        newcomer = self._news.newcomer or self._newcomer()
        has_ended = self._news.has_ended or bool(silent) or any(pulse.report for pulse in alive)
        is_complete = all(pulse.report for pulse in alive)
        self._news = News(has_ended, newcomer, self._decide(newcomer) if is_complete else None)
        if self._news.verdict and self._news.verdict.notice:
            self._round.open_next()
        self._round.keys.set("news", json.dumps(self._news))

    def _read_pulses(self) -> None:
        cards = self._round.cards
        texts = self._round.keys.multi_get([f"pulse/{card.token}" for card in cards])
        for card, pulse in zip(cards, map(Pulse.parse, texts), strict=True):
            if pulse.beat != self._pulses[card].beat:
                self._pulses[card], self._heard_at[card] = pulse, time.monotonic()

    def _silence_of(self, card: Card) -> float:
        return time.monotonic() - self._heard_at[card]

    def _newcomer(self) -> str:
        keys = self._round.keys
        has_room = len(self._round.cards) < self._placement.max_nnodes
        return keys.get("newcomer").decode() if has_room and keys.check(["newcomer"]) else ""

    def _decide(self, newcomer: str) -> Verdict:
        reports = [pulse.report or self._loss_of(card) for card, pulse in self._pulses.items()]
        limit = self._placement.max_restarts
        return decide(reports, self._restarts, limit, newcomer, self._round.host_of)

    def _loss_of(self, card: Card) -> Report:
        message = (
            f"lost {card.name}: it has not answered for {self._silence_of(card):.0f} s. The host, "
            "its link or its command has failed"
        )
        return Report([Ending(Kind.HOST_LOST, message)])
