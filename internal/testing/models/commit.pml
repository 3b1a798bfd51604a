/*
 * One transaction across shards, and its recovery (docs/architecture.md).
 *
 * The transaction has three parts. Part 0 is its home, on shard 0. Parts 1 and 2 are on shard 1,
 * until a split gives part 2 to shard 2. A shard is one step of a log, so Raft is not in the model.
 *
 * A message is a flag that lets its step happen at any later time, or never. So every message may be
 * delayed, reordered or lost, and the coordinator may die anywhere. All but a prepare may also be
 * repeated. Any number of hosts settle the transaction at any time, however young it is: they share
 * what they have ever seen, so each may act on any of it, however old.
 *
 * Each #ifdef takes out one rule, or asserts that a state is never reached, and must fail.
 */

#define PARTS 3
#define ATTEMPTS 2
#define ALL 7
#define NONE 0
#define PREPARED 1
#define DONE 2

#define owner(p) ((p == 2 && !split) -> 1 : p)
#define partsOf(s) ((s == 1 && !split) -> 6 : (1 << s))
#define exists(s) (s < 2 || split)
#define has(s, a, st) (state[s] == st && voted[s] == a)
#define each(p) for (p : 0 .. PARTS - 1)

/* The shards. A record is of one attempt, and attempts count from 1. */
bool split;
byte state[3], voted[3], barred[3];
byte applied[PARTS];

/* The coordinator. The masks are of parts. */
byte attempt, yes;
bool refused, toldCommitted, toldAborted;

typedef Messages {
	/* The prepares in flight, by shard, and whether they were routed after the split. */
	byte prepares;
	bool routedAfterSplit;
	bool commit, abort, forget;
	/* The parts that have confirmed a commit, and those whose yes a settler has seen. */
	byte confirmed, sawYes
}
Messages m[ATTEMPTS + 1];

/* These are 0 between steps. */
byte p, t, n;

inline drop(s) { state[s] = NONE; voted[s] = 0 }

inline begin() {
	attempt++; yes = 0; refused = false;
	m[attempt].routedAfterSplit = split;
	m[attempt].prepares = (split -> 7 : 3)
}

/* With willing false, a guard has failed or a lock is taken. With heard false, the reply is lost. */
inline prepare(s, a, willing, heard) {
#ifndef PREPARE_RUNS_TWICE
	m[a].prepares = m[a].prepares & ~(1 << s);
#endif
	if
	:: state[s] != NONE && (state[s] == DONE || voted[s] == a) -> skip
	:: else ->
		if
		:: willing && a > barred[s] && a > voted[s] && (s != 1 || split == m[a].routedAfterSplit) ->
			state[s] = PREPARED; voted[s] = a;
			yes = ((heard && a == attempt) -> yes | partsOf(s) : yes)
		:: else -> refused = refused || heard && a == attempt
		fi
	fi
}

inline commitAt(s, a) {
	if
	:: has(s, a, PREPARED) ->
		each(p) { applied[p] = applied[p] + (owner(p) == s) }
#ifdef COMMIT_LEAVES_NO_RECORD
		drop(s)
#else
		state[s] = DONE
#endif
	:: else
	fi;
	m[a].confirmed = m[a].confirmed | partsOf(s);
#ifdef FORGET_BEFORE_ALL_COMMIT
	m[a].forget = true
#else
	m[a].forget = m[a].forget || m[a].confirmed == ALL
#endif
}

inline abortAt(s, a) {
	if
#ifdef ABORT_HITS_LATER_ATTEMPT
	:: state[s] == PREPARED -> drop(s)
#else
	:: state[s] == PREPARED && voted[s] <= a -> drop(s)
#endif
	:: else
	fi
}

inline forgetAt(s, a) { if :: has(s, a, DONE) -> drop(s) :: else fi }

/* A settler asks one shard, and draws whatever conclusion it then can. */
inline inquire(s, a) {
	if
	:: has(s, a, DONE) -> m[a].commit = true
	:: has(s, a, PREPARED) ->
		m[a].sawYes = m[a].sawYes | partsOf(s);
#ifdef COMMIT_ON_ONE_VOTE
		m[a].commit = true
#else
		m[a].commit = m[a].commit || m[a].sawYes == ALL
#endif
	:: else ->
#ifndef NO_DOES_NOT_BAR_PREPARE
		barred[s] = (a > barred[s] -> a : barred[s]);
#endif
		m[a].abort = true;
		/* A shard that has committed forgets by itself once the home has. */
		m[a].forget = m[a].forget || s == 0 && (has(1, a, DONE) || has(2, a, DONE))
	fi
}

inline check() {
	each(p) {
		assert(applied[p] <= 1);
		assert(!toldAborted || !applied[p]);
		/* Once the caller has been told, or any part shows, a read of any part waits or sees it. */
		assert(!(toldCommitted || applied[0] || applied[1] || applied[2]) || applied[p] || state[owner(p)] == PREPARED)
	}
#ifdef REACH_COMMIT_BY_SETTLERS
	assert(!(attempt == 2 && split && !m[2].routedAfterSplit && !toldCommitted && applied[2] && m[2].forget));
#endif
	p = 0
}

#define steps(s, a) \
	:: d_step { m[a].prepares & (1 << s) -> prepare(s, a, true, true); check() } \
	:: d_step { m[a].prepares & (1 << s) -> prepare(s, a, true, false); check() } \
	:: d_step { m[a].prepares & (1 << s) -> prepare(s, a, false, true); check() } \
	:: d_step { exists(s) && m[a].commit -> commitAt(s, a); check() } \
	:: d_step { exists(s) && m[a].abort -> abortAt(s, a); check() } \
	:: d_step { exists(s) && m[a].forget -> forgetAt(s, a); check() } \
	:: d_step { exists(s) && a <= attempt -> inquire(s, a); check() }

active proctype transaction() {
	d_step { begin() }
	do
	steps(0, 1) steps(1, 1) steps(2, 1)
	steps(0, 2) steps(1, 2) steps(2, 2)

	/* The coordinator answers after one round, or after a "no" gives up or tries again. */
	:: d_step { yes == ALL && !toldCommitted -> toldCommitted = true; m[attempt].commit = true; check() }
	:: d_step { refused && !toldAborted -> toldAborted = true; m[attempt].abort = true; check() }
#ifdef RETRY_WITHOUT_A_NO
	:: d_step { attempt < ATTEMPTS && !toldCommitted && !toldAborted -> m[attempt].abort = true; begin() }
#else
	:: d_step { refused && attempt < ATTEMPTS && !toldAborted -> m[attempt].abort = true; begin() }
#endif
#ifdef TIMER_ABORTS
	:: d_step { state[1] == PREPARED -> drop(1); check() }
#endif

	:: d_step {
		!split -> split = true;
#ifndef CHILD_LACKS_VOTES
		state[2] = state[1]; voted[2] = voted[1];
#endif
		barred[2] = barred[1];
		check()
	}

	/* From every state, one settler that loses no message leaves no lock and no record. */
	:: d_step {
		for (n : 1 .. ATTEMPTS) {
			m[n].commit = false; m[n].abort = false; m[n].forget = false; m[n].sawYes = 0; m[n].confirmed = 0;
			for (t : 0 .. 1 + split) { inquire(t, n) }
			for (t : 0 .. 1 + split) { if :: m[n].commit -> commitAt(t, n) :: else -> abortAt(t, n) fi }
			for (t : 0 .. 1 + split) { if :: m[n].forget -> forgetAt(t, n) :: else fi }
		}
		check();
		assert(state[0] == NONE && state[1] == NONE && state[2] == NONE);
		assert(applied[0] == applied[1] && applied[1] == applied[2]);
		/* The search ends here, so these need not be told apart. */
		for (n : 1 .. ATTEMPTS) { m[n].prepares = 0; m[n].sawYes = 0; m[n].routedAfterSplit = false }
		n = 0; t = 0
	} break
	od
}
