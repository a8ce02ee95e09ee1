/* The notification of src/sync/notification.rs, for threads 0 to THREADS - 1. It is put ahead of
   each model.

   A token is the bit "a signal has come since", so the count has no bound and never wraps. Every
   step is sequentially consistent: weak memory is left to loom. */

#define THREADS 4

byte observers;
bit signalled[THREADS], asleep[THREADS];

#define set_all(bits, value) d_step { bits[0] = value; bits[1] = value; bits[2] = value; bits[3] = value }

inline wake_all() {
    set_all(asleep, 0)
}

inline begin_observe() {
    observers++;
    signalled[_pid] = 0
}

inline end_observe() {
    d_step { observers--; signalled[_pid] = 1 }
}

inline wait_for_token() {
    do
    :: signalled[_pid] -> break
    :: else ->
        if
        :: asleep[_pid] = !signalled[_pid]; !asleep[_pid]
        :: skip /* a spurious wake */
        fi
    od;
    end_observe()
}

inline signal() {
    if
    :: observers > 0 -> set_all(signalled, 1); wake_all()
    :: else
    fi
}
