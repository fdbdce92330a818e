#pragma once

namespace fulmen {

// Lets the user stop a long compilation: it throws what the handler throws. Cheap enough for any loop that can be left.
void check_for_interruption();

// The handler is called from any thread that compiles, a few times a second.
void set_interruption_handler(void (*handler)());

}  // namespace fulmen
