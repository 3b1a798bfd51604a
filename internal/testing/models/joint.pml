/*
 * Joint consensus as docs/reconfiguration.md has it: a configuration takes effect when it is appended,
 * and a replica falls back to the one before when that entry is overwritten.
 *
 * The voters change from {A,B,C} to {C,D,E}. At the start A leads term 1, and all five hold its log,
 * D and E as learners. Any replica may campaign at any time, for up to TERMS terms, and after each step
 * the model also asks who could win one more. A leader that has crashed is one that takes no more steps.
 *
 * An election is one step, and so is the sending of one entry. A leader counts an acknowledgement even
 * after its sender has moved on. Logs that end in the same entry are equal, so a replica's log is kept
 * as the term and the index of its last entry, and the entries only once for each leader.
 *
 * Each #ifdef takes out one rule, or asserts that a state is never reached, and must fail.
 */

#define TERMS 3
#define LENGTH 5
#define OLD 0
#define JOINT 1
#define NEW 2

#define count(set) (((set) & 1) + ((set) >> 1 & 1) + ((set) >> 2 & 1))
#define ofOld(set) (count(set) >= 2)
#define ofNew(set) (count((set) >> 2) >= 2)
#if defined(MAJORITY_OF_THE_UNION)
#define ofJoint(set) (count(set) + ((set) >> 3 & 1) + ((set) >> 4 & 1) >= 3)
#elif defined(JOINT_NEEDS_ONLY_THE_NEW)
#define ofJoint(set) ofNew(set)
#else
#define ofJoint(set) (ofOld(set) && ofNew(set))
#endif
#define quorum(c, set) (c == OLD -> ofOld(set) : (c == NEW -> ofNew(set) : ofJoint(set)))

/* Entry i of the log of the leader of term t: its term, and the configuration as of it. */
#define termAt(t, i) entries[(t) * (LENGTH + 1) + (i)].term
#define configAt(t, i) entries[(t) * (LENGTH + 1) + (i)].config
#define upToDate(c, v) (r[c].lastTerm > r[v].lastTerm || r[c].lastTerm == r[v].lastTerm && r[c].last >= r[v].last)
#define holds(s, t, i) (r[s].last >= (i) && termAt(r[s].lastTerm, i) == (t))
#define matched(t, s) match[(t) * 5 + (s)]

typedef Entry { unsigned term : 2; unsigned config : 2 }
Entry entries[(TERMS + 1) * (LENGTH + 1)];

typedef Replica { unsigned term : 2; unsigned lastTerm : 2; unsigned last : 3; unsigned config : 2; bit leads; unsigned commit : 3 }
Replica r[5];

/* What each term's leader has been told, for as long as it leads. */
byte match[(TERMS + 1) * 5];
/* The terms that have had a leader, and the last entry that any leader has committed. */
byte elected, committedTerm, committed;

/* These are 0 between steps. */
byte i, s, set, next;

/* The configuration in effect is the newest in the log. */
inline takeEffect(x) {
#if defined(NO_FALL_BACK)
	r[x].config = (configAt(r[x].lastTerm, r[x].last) > r[x].config -> configAt(r[x].lastTerm, r[x].last) : r[x].config)
#else
#ifdef REACH_FALL_BACK
	assert(r[x].config <= configAt(r[x].lastTerm, r[x].last));
#endif
	r[x].config = configAt(r[x].lastTerm, r[x].last)
#endif
}

inline enter(x, later) {
	if
	:: r[x].leads -> for (i : 0 .. 4) { matched(r[x].term, i) = 0 }; i = 0
	:: else
	fi;
	r[x].term = later; r[x].leads = 0; r[x].commit = 0
}

inline append(l, c) {
	r[l].last++; r[l].lastTerm = r[l].term;
	termAt(r[l].term, r[l].last) = r[l].term; configAt(r[l].term, r[l].last) = c;
	matched(r[l].term, l) = r[l].last;
	takeEffect(l)
}

/* No replica that lacks a committed entry could be elected. */
inline check() {
	for (s : 0 .. 4) {
		if
		:: committed > 0 && !holds(s, committedTerm, committed) ->
			set = 0;
			for (i : 0 .. 4) { set = set | (upToDate(s, i) << i) }
			assert(!quorum(r[s].config, set));
			assert(!r[s].leads || r[s].term < committedTerm)
		:: else
		fi
	}
#ifdef REACH_THREE_CONFIGURATIONS
	assert(!(r[1].config == OLD && r[4].config == JOINT && r[3].config == NEW && configAt(committedTerm, committed) == NEW));
#endif
	s = 0; i = 0; set = 0; next = 0
}

#define grants(c, t, voters, v) (!(voters >> v & 1) || r[v].term < t && upToDate(c, v))
/* A campaign that fails only uses up a term, so terms are numbered by those that have had a leader. */
#define wins(c, t, voters) (r[c].term < t && elected >> (t - 1) & 1 && quorum(r[c].config, voters) && \
	grants(c, t, voters, 0) && grants(c, t, voters, 1) && grants(c, t, voters, 2) && grants(c, t, voters, 3) && grants(c, t, voters, 4))

inline elect(c, t, voters) {
	assert(!(elected >> t & 1));
	elected = elected | 1 << t;
	for (s : 0 .. 4) { if :: s == c || voters >> s & 1 -> enter(s, t) :: else fi }
	for (i : 1 .. r[c].last) { termAt(t, i) = termAt(r[c].lastTerm, i); configAt(t, i) = configAt(r[c].lastTerm, i) }
	r[c].leads = 1;
	next = configAt(t, r[c].last);
	append(c, next);
	check()
}

/* The follower takes the first entry that it lacks, in place of all from there on. */
inline replicate(l, f) {
	if :: r[f].term < r[l].term -> enter(f, r[l].term) :: else fi;
	next = 1;
	do
	:: next <= r[l].last && holds(f, termAt(r[l].term, next), next) -> next++
	:: else -> break
	od;
	r[f].lastTerm = termAt(r[l].term, next); r[f].last = next;
	takeEffect(f);
#ifdef COMMIT_OLD_ENTRIES_BY_COUNT
	matched(r[l].term, f) = next;
#else
	matched(r[l].term, f) = (r[f].lastTerm == r[l].term -> next : 0);
#endif
	check()
}

#define has(l, x, index) ((matched(r[l].term, x) >= index) << x)
#define holders(l, index) (has(l, 0, index) | has(l, 1, index) | has(l, 2, index) | has(l, 3, index) | has(l, 4, index))
#ifdef COMMIT_OLD_ENTRIES_BY_COUNT
#define countable(l, index) true
#else
#define countable(l, index) (termAt(r[l].term, index) == r[l].term)
#endif
#define commits(l, index) (r[l].leads && r[l].commit < index && index <= r[l].last && countable(l, index) && \
	quorum(r[l].config, holders(l, index)))

inline commitUpTo(l, index) {
	r[l].commit = index;
	if
	:: index > committed ->
		assert(committed == 0 || termAt(r[l].term, committed) == committedTerm);
		committed = index; committedTerm = termAt(r[l].term, index)
	:: else -> assert(termAt(committedTerm, index) == termAt(r[l].term, index))
	fi;
	takeEffect(l);
	check()
}

/* A leader goes on only once its log is committed, which includes an entry of its own term. */
#ifdef NEXT_STEP_BEFORE_COMMIT
#define mayChange(l) (r[l].leads && r[l].config != NEW)
#else
#define mayChange(l) (r[l].leads && r[l].config != NEW && r[l].commit == r[l].last)
#endif
#ifdef NO_JOINT_STEP
#define following(c) NEW
#else
#define following(c) (c + 1)
#endif

/* Any other quorum contains one of these, and its further voters may as well hear of the term later. */
#define by(c, t, voters) :: d_step { wins(c, t, (voters)) -> elect(c, t, (voters)) }
#define elections(c, t) by(c, t, 3) by(c, t, 5) by(c, t, 6) by(c, t, 12) by(c, t, 20) by(c, t, 24) \
	by(c, t, 13) by(c, t, 14) by(c, t, 21) by(c, t, 22) by(c, t, 27)
#define to(l, f) :: d_step { l != f && r[l].leads && r[f].term <= r[l].term && !holds(f, r[l].term, r[l].last) -> replicate(l, f) }
#define upTo(l, index) :: d_step { commits(l, index) -> commitUpTo(l, index) }

proctype replica(byte me) {
end:
	do
	elections(me, 2) elections(me, 3)
	to(me, 0) to(me, 1) to(me, 2) to(me, 3) to(me, 4)
	upTo(me, 1) upTo(me, 2) upTo(me, 3) upTo(me, 4) upTo(me, 5)
	:: d_step { mayChange(me) && r[me].last < LENGTH -> next = following(r[me].config); append(me, next); check() }
	od
}

init {
	atomic {
		d_step { for (s : 0 .. 4) { r[s].term = 1 } s = 0; r[0].leads = 1; elected = 2 }
		run replica(0); run replica(1); run replica(2); run replica(3); run replica(4)
	}
}
