"""Text that the commands and the page must show alike."""

#: Each is shown as it is.
ORDINARY = [
    "\U0001f468\u200d\U0001f469\u200d\U0001f467 \u2764\ufe0f\u200d\U0001f525 1\ufe0f\u20e3",
    "\U0001fa77 \U0001f3f4\U000e0067\U000e0062\U000e0077\U000e006c\U000e0073\U000e007f",
    "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645",
    "\u0915\u094d\u200d\u0937",
    "10\xa0km, oui\u202f!",
]

#: Each is shown as JSON's ASCII form has it.
DECEIVING = [
    "ad\u200dmin",
    "ad\u200cmin",
    "a\u202eb\u2066",
    "a\u200b\ufeff\xad",
    "a\u3164\u034f",
    "a\ufe0f\U000e0100",
    "a\U000e0068\U000e0069",
    "a\u2028\x9b",
]
