// Finds races: two accesses to the same bytes, at least one of them a write, that nothing puts in order.
//
// Each stream counts its launches. A `Clock` says how many launches of each stream are known to have ended: a stream
// learns that from the events that it waits for, and the host from its waits and queries. A launch comes after all that
// the host knows. The host's threads share one clock, because the emulator can't see how they synchronize.
#include <pthread.h>

#include "emulator.h"

typedef struct {
    Stream *stream;  // NULL for the host.
    long number;
} Launch;

typedef struct Access {
    Region region;
    bool writes;
    Launch launch;
    const char *source, *captured_source;  // The second is that of an operator in the graph that the first replays.
} Access;

atomic_bool emulator_copies_pinned_memory;  // Whether the host's own accesses can race with anything.

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int stream_count;  // Streams are numbered from 1, at their first launch.
static Clock host;
static Accesses unfinished;  // Those that the host has not waited for.
static Launch latest_pinned_copies[MAX_STREAMS];

static __thread const char *source = "a thread outside Python", *replay_source = "a graph's replay";
static __thread Launch latest;

static void acquire(void) { pthread_mutex_lock(&lock); }

static void release(void) { pthread_mutex_unlock(&lock); }

// A loader may fork its workers while another thread holds the lock.
__attribute__((constructor)) static void survive_forks(void) { pthread_atfork(acquire, release, release); }

// ---- Order

static bool has_ended(Launch launch, const Clock *clock) { return !launch.stream || launch.number <= clock->launches[launch.stream->number]; }

static bool includes(const Clock *clock, const Clock *other) {
    for (int number = 1; number <= stream_count; number++) {
        if (other->launches[number] > clock->launches[number]) return false;
    }
    return true;
}

static void merge(Clock *clock, const Clock *other) {
    for (int number = 1; number <= stream_count; number++) {
        if (other->launches[number] > clock->launches[number]) clock->launches[number] = other->launches[number];
    }
}

void order_launch(Stream *stream) {
    acquire();
    if (!stream->number && (stream->number = ++stream_count) == MAX_STREAMS) DIE("only %d streams can be used", MAX_STREAMS - 1);
    merge(&stream->clock, &host);
    latest = (Launch){stream, ++stream->clock.launches[stream->number]};
    release();
}

void order_after(Clock *clock, const Clock *earlier) {
    acquire();
    merge(clock, earlier);
    release();
}

bool host_is_after(const Clock *clock) {
    acquire();
    bool is_after = includes(&host, clock);
    release();
    return is_after;
}

void order_host_after(const Clock *clock) {
    acquire();
    if (!includes(&host, clock)) {
        merge(&host, clock);
        int kept = 0;
        for (int i = 0; i < unfinished.count; i++) {
            if (!has_ended(unfinished.items[i].launch, &host)) unfinished.items[kept++] = unfinished.items[i];
        }
        unfinished.count = kept;
        bool copies = false;
        for (int number = 1; number <= stream_count; number++) copies |= !has_ended(latest_pinned_copies[number], &host);
        emulator_copies_pinned_memory = copies;
    }
    release();
}

// ---- Regions

static size_t common_divisor(size_t a, size_t b) { return b ? common_divisor(b, a % b) : a; }

static bool spans_meet(const Region *a, const Region *b) { return a->start < b->start + b->size && b->start < a->start + a->size; }

// Whether the rows of each lie in the gaps of the other, as do two columns of a matrix.
static bool interleave(const Region *a, const Region *b) {
    if (a->start > b->start) return interleave(b, a);
    size_t pitch = common_divisor(a->pitch, b->pitch);
    if (!pitch) return false;
    size_t offset = (b->start - a->start) % pitch;
    return offset >= a->width && offset + b->width <= pitch;
}

static bool covers(const Region *a, const Region *b) {
    if (a->pitch) return a->start == b->start && a->size == b->size && a->pitch == b->pitch && a->width == b->width;
    return a->start <= b->start && b->start + b->size <= a->start + a->size;
}

// ---- Accesses

static char *describe(const Access *access) {
    char place[32] = "the host", *text;
    if (access->launch.stream) snprintf(place, sizeof place, "stream %d", access->launch.stream->number);
    const char *captured = access->captured_source;
    int length = asprintf(&text, "  A %s on %s by %s%s%s", access->writes ? "write" : "read", place, access->source, captured ? "\n    of the captured " : "", captured ? captured : "");
    return length < 0 ? "" : text;
}

// Ends the process if `access` races with an earlier one. Needs `lock`.
static void add(Access access) {
    Stream *stream = access.launch.stream;
    Accesses *list = stream && is_capturing(stream) ? captured_accesses() : &unfinished;
    const Clock *clock = stream ? &stream->clock : &host;
    for (int i = list->count - 1; i >= 0; i--) {
        Access *earlier = &list->items[i];
        if (!spans_meet(&earlier->region, &access.region) || interleave(&earlier->region, &access.region)) continue;
        if (!has_ended(earlier->launch, clock)) {
            if (earlier->writes || access.writes) DIE("race on the memory at %p. The second access does not wait for the first.\n%s\n%s", access.region.start, describe(earlier), describe(&access));
        } else if (stream && covers(&access.region, &earlier->region) && access.writes >= earlier->writes) {
            *earlier = list->items[--list->count];  // Whatever races with that one now races with this one.
        }
    }
    if (has_ended(access.launch, &host)) return;
    if (list->count == list->capacity) {
        list->capacity = 2 * list->capacity + 64;
        list->items = realloc(list->items, list->capacity * sizeof(Access));
    }
    list->items[list->count++] = access;
}

static void note(Region region, bool writes, Launch launch) {
    if (!region.size) return;
    acquire();
    add((Access){region, writes, launch, source});
    release();
}

void note_access(const void *start, size_t size, bool writes) { note((Region){start, size, size}, writes, latest); }

void note_pinned_access(const void *start, size_t size, bool writes) {
    note_access(start, size, writes);
    acquire();
    latest_pinned_copies[latest.stream->number] = latest;
    emulator_copies_pinned_memory = true;
    release();
}

void note_replay(const Accesses *graph) {
    source = replay_source;
    acquire();
    for (int i = 0; i < graph->count; i++) add((Access){graph->items[i].region, graph->items[i].writes, latest, source, graph->items[i].source});
    // The graph may hold copies of pinned memory.
    latest_pinned_copies[latest.stream->number] = latest;
    emulator_copies_pinned_memory = true;
    release();
}

// ---- For python/cuda_emulator/races.py

// Names this thread's coming accesses in a report. The text must stay valid.
void emulator_begin_operator(const char *text) {
    source = text;
    latest = (Launch){0};
}

// A replay has a name of its own, because torch calls operators just before it launches the graph.
void emulator_begin_replay(const char *text) { replay_source = text; }

// An access of the operator's last launch. One that has launched nothing has touched nothing.
void emulator_note_on_device(const char *start, size_t size, size_t width, size_t pitch, bool writes) {
    if (latest.stream) note((Region){start, size, width, pitch}, writes, latest);
}

void emulator_note_on_host(const char *start, size_t size, size_t width, size_t pitch, bool writes) {
    note((Region){start, size, width, pitch}, writes, (Launch){0});
}
