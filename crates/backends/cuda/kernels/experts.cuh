#pragma once

// The rows that one block multiplies by one expert: a stretch of the picks, once they are sorted. It may be empty.
struct Group { u32 expert, first, count; };
