"""Feeds: events are encoded once and shared, and each receiver has a cursor into them.

Nothing here does I/O. The clock, the source of events and the outlets are passed in, so a simulation can run this code.
Times are stamps: microseconds on the engine's clock. Sizes are weights: an event's bytes plus a fixed overhead. A
module imports only from its own row of this table and the rows below it.

| Modules                                              | Job                                                       |
|------------------------------------------------------|-----------------------------------------------------------|
| `receiver`                                           | Decides what one receiver is sent next, and what it loses |
| `feed`                                               | Takes new events, and chooses how to deliver them         |
| `inline_delivery`, `broadcast`, `health`, `snapshot` | The two fast paths; a receiver's state and its snapshot   |
| `reader`, `turns`, `pages`                           | A receiver's cursor and counts; snapshots that are shared |
| `cached_log`                                         | A feed's events, from its cache or its source             |
| `link`                                               | Writes to one connection                                  |
| `hub`                                                | Schedules the work of all the above                       |
| The rest                                             | Batches, the budget, credit, policies and conflation      |
"""
