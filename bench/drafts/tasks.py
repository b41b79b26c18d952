"""Edits and open questions. The drafter was tuned on none of them."""

INVENTORY = """class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, qty):
        if qty <= 0:
            raise ValueError("quantity must be positive")
        self.items[name] = self.items.get(name, 0) + qty

    def remove(self, name, qty):
        if self.items.get(name, 0) < qty:
            raise KeyError(f"not enough of {name}")
        self.items[name] -= qty
        if self.items[name] == 0:
            del self.items[name]

    def report(self):
        lines = []
        for name in sorted(self.items):
            lines.append(f"{name}: {self.items[name]}")
        return "\\n".join(lines)
"""

RETRY = """async function fetchWithRetry(url, options) {
  var attempts = 0;
  var delay = 250;
  while (attempts < options.retries) {
    try {
      var response = await fetch(url, { headers: options.headers });
      if (response.ok) {
        return await response.json();
      }
      console.warn("request failed with status " + response.status);
    } catch (error) {
      console.warn("network error: " + error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, delay));
    attempts += 1;
    delay *= 2;
  }
  throw new Error("giving up on " + url);
}
"""

NOTICE = """\
The library will be closed from Monday to Wednesday next week while the heating system is \
replaced. Books that are due on those days can be returned on Thursday without a fine, and the \
drop box by the main entrence will stay open as usual. Members who have reserved a study room \
will recieve an email with a new time. The children's reading hour moves to the town hall, where \
it will start at ten in the morning. We are sorry for the inconvenience, and we hope that the \
building will be much more comfortible this winter. If you have any questions, please ask at the \
front desk or call us during opening hours."""

STORY = """\
Marta left the harbour before sunrise, as she had done every day for thirty years. The sea was \
flat and grey, and the gulls followed the boat as far as the lighthouse. By noon Marta had \
hauled forty pots and found only six lobsters, which would barely pay for the fuel. She ate her \
bread in the wheelhouse and listened to the forecast. A storm was coming from the west, sooner \
than anyone had expected. Marta looked at the last line of buoys, far out by the reef, and \
thought about the bill from the boatyard. Then she turned the wheel and headed home."""

SERVICE = """{
  "name": "billing",
  "version": "2.4.1",
  "replicas": 3,
  "image": "registry.example.com/billing:2.4.1",
  "ports": [8080, 9090],
  "limits": {"cpu": "500m", "memory": "256Mi"},
  "environment": {
    "LOG_LEVEL": "info",
    "DATABASE_HOST": "db.internal",
    "DATABASE_POOL": "12",
    "CURRENCY": "EUR"
  },
  "health": {"path": "/healthz", "interval_seconds": 15, "timeout_seconds": 3}
}"""

ORDERS = """[
  {"id": 4182, "customer": "Okafor", "city": "Lagos", "total": 61.5, "status": "open"},
  {"id": 4190, "customer": "Lindqvist", "city": "Malmo", "total": 18.0, "status": "shipped"},
  {"id": 4203, "customer": "Tanaka", "city": "Sendai", "total": 240.75, "status": "open"},
  {"id": 4217, "customer": "Moreau", "city": "Nantes", "total": 99.9, "status": "cancelled"}
]"""

EDITS = {
    "Python": f"Rename `qty` to `amount` in this code. Reply with the whole code.\n\n{INVENTORY}",
    "JavaScript": f"Replace `var` with `let` in this code. Reply with the whole code.\n\n{RETRY}",
    "Spelling": f"Correct the spelling in this text. Reply with the whole text.\n\n{NOTICE}",
    "A name": f"Change Marta to Ingrid in this text. Reply with the whole text.\n\n{STORY}",
    "An object": f"Set replicas to 5 and CURRENCY to USD. Reply with the whole JSON.\n\n{SERVICE}",
    "A list": f'Change every "open" status to "paid". Reply with the whole JSON.\n\n{ORDERS}',
}

QUESTIONS = [
    "Why is the sky blue at noon and red in the evening?",
    "Give me advice for my first week as a teacher.",
    "Write a short story about a robot that learns to cook.",
    "What should I see on a weekend in Lisbon?",
]
