"""Requests for a chat model, written by a model for this benchmark."""

_LIGHTHOUSE = (
    "The lighthouse on Karsten Point was built in 1871, after three cargo ships ran aground there in one winter. Its "
    "first keeper lived on the rock with her two sons and climbed the 112 steps every four hours to wind the clockwork "
    "that turned the lens. Oil gave way to electricity in 1934, and the last keeper left in 1979, when the lamp was "
    "automated. The tower then decayed until a group of fishermen raised the money to repair it. Today it houses a "
    "small museum, which about nine thousand people visit each summer, although the causeway floods twice a day."
)
_MEETING = (
    "The library committee met on Tuesday to discuss the budget for next year. Heating costs have risen by a fifth, "
    "and the roof of the reading room needs repairs before the autumn. Two members proposed closing on Mondays, but "
    "the others objected that pupils rely on the library for homework. The committee agreed instead to cancel several "
    "magazine subscriptions, to ask the council for a grant for the roof, and to recruit volunteers for the evening "
    "shift. It will meet again in six weeks to review the council's answer."
)
_BEES = (
    "Honey bees keep the centre of their nest near 35 degrees, because their brood develops badly outside a narrow "
    "range. In hot weather, some workers fetch water and spread it on the comb while others fan with their wings, so "
    "that it evaporates. In winter the colony forms a tight cluster, and the bees inside it shiver their flight "
    "muscles to make heat. Bees on the outside act as insulation, and take turns moving inward. A colony may eat "
    "twenty kilograms of honey before spring, which is why beekeepers weigh their hives in October."
)
_OUTAGE = (
    "At 14:05 the payment service began to reject about a third of all requests. The engineer on call first suspected "
    "the database, which was healthy. At 14:40 she found that a certificate had expired on four of the twelve servers, "
    "because the job that renews certificates had been disabled during a migration in March. She renewed them by hand, "
    "and errors stopped at 14:52. No payment was charged twice. The team will enable the job again, and add an alert "
    "that fires thirty days before any certificate expires."
)

REQUESTS = {
    "Chat": [
        "Why do leaves change colour in autumn?",
        "I have a job interview tomorrow and feel nervous. What should I do tonight?",
        "Tell me a short story about a fox who wants to learn to sail.",
        "What is the difference between a virus and a bacterium?",
    ],
    "Code": [
        "Write a Python function that merges two sorted lists.",
        "Write a JavaScript function that counts the words in a string.",
        "Write a Python class for a bank account, with deposits and withdrawals.",
        "Write a C function that reverses a linked list.",
    ],
    "Summaries": [f"Summarize this text:\n\n{text}" for text in (_LIGHTHOUSE, _MEETING, _BEES, _OUTAGE)],
}

# On other subjects than those above.
_QUESTIONS = (
    "how volcanoes form, why the Roman empire fell, how to cook rice, what inflation is, how to train a puppy, "
    "why we sleep, how an engine works, how to plan a holiday, what makes a good poem, how vaccines are tested, "
    "how to learn a language, why the moon has phases, how elections work, how to grow tomatoes, what jazz is, "
    "how to save money, how to be a good friend, why ice floats, how to run a marathon, what a novel needs"
)
_PROGRAMS = (
    "finds prime numbers, reads a CSV file, checks for a palindrome, computes a factorial, implements a queue, "
    "does a binary search, converts temperatures, multiplies matrices, parses a date, walks a directory"
)
EARLIER_REQUESTS = [f"Explain {question}." for question in _QUESTIONS.split(", ")]
EARLIER_REQUESTS += [f"Write a Python program that {task}." for task in _PROGRAMS.split(", ")]
