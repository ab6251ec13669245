"""One run of one benchmark: its settings, its figures, and the targets that they are held to."""

import gc
from statistics import median

import attrs

OURS = "ours"


@attrs.define
class Run:
    tiny: bool = False
    #: None leaves the number to each benchmark.
    repeat: int | None = None
    #: The program of each peer that takes part, by name.
    peers: dict = attrs.Factory(dict)
    #: Of the peers that have been started.
    versions: dict = attrs.Factory(dict)
    _measures: dict = attrs.Factory(dict)
    _targets: list = attrs.Factory(list)

    def size(self, full, tiny):
        return tiny if self.tiny else full

    def present(self, **subjects):
        """Of the subjects, given by the name of their peer, those that take part."""
        return [subject for peer, subject in subjects.items() if peer in self.peers]

    def repeats(self, usual):
        return self.repeat or self.size(usual, 1)

    def turns(self, subjects, repeats):
        """Yield each subject once a repeat, from a new start, so that drift hits all alike."""
        subjects = list(subjects)
        for repeat in range(self.repeats(repeats)):
            start = repeat % len(subjects)
            for subject in subjects[start:] + subjects[:start]:
                gc.collect()
                yield subject

    def record(self, measure, unit, subject, value):
        entry = self._measures.setdefault(measure, {"unit": unit, "samples": {}})
        entry["samples"].setdefault(subject, []).append(value)

    def median(self, measure, subject):
        return median(self._measures[measure]["samples"][subject])

    def target(self, measure, subject, against=None, *, at_most=None, at_least=None, worst=False):
        """Bound a subject's median, as a multiple of another's or else in the measure's unit.

        With no bound, the ratio is only shown. With ``worst``, the worst repeat is judged instead.
        """
        samples = self._measures[measure]["samples"]
        value = met = None
        if subject in samples and (against is None or against in samples):
            ours = samples[subject]
            theirs = [1] * len(ours) if against is None else samples[against]
            pairs = (
                list(zip(ours, theirs, strict=True)) if worst else [(median(ours), median(theirs))]
            )
            if all(base > 0 for _, base in pairs):  # At a tiny size, memory may not grow at all.
                value = (max if at_least is None else min)(each / base for each, base in pairs)
                if at_most is not None:
                    met = value <= at_most
                elif at_least is not None:
                    met = value >= at_least
        self._targets.append(
            {
                "measure": measure,
                "subject": subject,
                "against": against,
                "value": value,
                "at_most": at_most,
                "at_least": at_least,
                "met": met,
            }
        )

    def results(self):
        return {"tiny": self.tiny, "measures": self._measures, "targets": self._targets}
