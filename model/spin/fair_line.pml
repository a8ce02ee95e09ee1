/* Fair mode, as in src/pool/backed/line.rs: three small requests come back for ever, and a
   request for both blocks is still served. */

byte idle = 2;
chan line = [THREADS] of { byte };
bit served;

inline take(blocks) {
    d_step {
        if
        :: idle >= blocks -> idle = idle - blocks; granted = 1
        :: else
        fi
    }
}

inline allocate(blocks) {
    /* The line can fill between the look and the take, so each thread may overtake once. */
    if
    :: len(line) == 0 -> take(blocks)
    :: len(line) > 0
    fi;
    if
    :: granted
    :: else ->
        line!_pid;
        do
        ::  begin_observe();
            if
            :: line?[eval(_pid)] -> take(blocks)
            :: else
            fi;
            if
            :: granted -> break
            :: else -> wait_for_token()
            fi
        od;
        end_observe();
        line??eval(_pid);
        signal()
    fi
}

active [1] proctype large() {
    bit granted;
    allocate(2);
    served = 1
}

active [3] proctype small() {
    bit granted;
    do
    ::  allocate(1);
        d_step { idle++; granted = 0 };
        signal()
    od
}

ltl large_is_served { <> served }
