/* Promise 4: three requests and a device share two blocks, and every request is served.

   Thread 0 needs both blocks at once. Thread 1 takes one and then the other, so it depends on a wake
   that thread 0 cannot use. Thread 2 needs one. A release leaves its blocks idle, or pending until
   the device completes them. The device signals only if a refused request has armed it. */

byte idle = 2, pending, served;
bit armed;

inline allocate(blocks) {
    do
    ::  begin_observe();
        if
        :: d_step { idle >= blocks -> idle = idle - blocks; held = held + blocks }; break
        :: d_step { idle < blocks -> saw_pending = pending > 0 }
        fi;
        /* As Slot::watch does, it signals at once if the work has completed by now. */
        if
        :: d_step { saw_pending && pending > 0 -> armed = 1; saw_pending = 0 }
        :: d_step { saw_pending && pending == 0 -> saw_pending = 0 }; signal()
        :: !saw_pending
        fi;
        wait_for_token()
    od;
    end_observe()
}

active [3] proctype request() {
    byte held;
    bit saw_pending;
    do
    :: held == 0 || (held == 1 && _pid == 1) -> allocate((_pid == 0 -> 2 : 1))
    :: else -> break
    od;
    if
    :: d_step { idle = idle + held; held = 0 }
    :: d_step { pending = pending + held; held = 0 }
    fi;
    signal();
    served++
}

active [1] proctype device() {
    bit due;
    do
    ::  d_step { pending > 0 -> idle = idle + pending; pending = 0; due = armed; armed = 0 };
        if
        :: due -> due = 0; signal()
        :: else
        fi
    od
}

ltl all_are_served { <> (served == 3) }
