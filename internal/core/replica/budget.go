package replica

import "sync/atomic"

// A Budget bounds the bytes that a host spends on one purpose.
type Budget struct {
	// Limit is for the whole host. One shard may use a quarter of it.
	Limit int64
	used  atomic.Int64
	// stuck is the part of used that stuck state machines hold, up to Limit. It does
	// not count against the other shards, for it may never drain.
	stuck atomic.Int64
	_     [104]byte // keeps budgets out of one another's cache lines
}

// modestBytes is how much a shard may have and still be served when others
// have spent the budget.
const modestBytes = 64 << 10

// Add counts bytes as used, or as freed if n is negative.
func (b *Budget) Add(n int64) {
	if n != 0 {
		b.used.Add(n)
	}
}

// Used returns the bytes in use.
func (b *Budget) Used() int64 { return b.used.Load() }

// Spent reports whether the shards that are not stuck have used the whole budget.
func (b *Budget) Spent() bool { return b.used.Load()-b.stuck.Load() >= b.Limit }

// Share returns what one shard may use.
func (b *Budget) Share() int64 { return b.Limit / 4 }

// Admits reports whether a shard that uses own bytes may use size more. A single
// item may exceed what is left, so that large ones are not starved. Modest
// shards draw on a reserve, so that a few stuck ones cannot stop them.
func (b *Budget) Admits(own, size int64) bool {
	used := b.used.Load() - b.stuck.Load()
	if used >= b.Limit {
		return own+size <= modestBytes && used < 2*b.Limit
	}
	return own == 0 || own+size <= b.Share()
}

// An Account gathers one goroutine's changes to a budget, so that the host's goroutines
// seldom write to the same counter. Its owner must call Settle before it rests.
type Account struct {
	budget  *Budget
	pending int64
}

// settleBytes is the most by which a budget's count is out for each account.
const settleBytes = 16 << 10

// Account returns an account with nothing pending.
func (b *Budget) Account() Account { return Account{budget: b} }

// Add counts bytes as used, or as freed if n is negative.
func (a *Account) Add(n int64) {
	if a.pending += n; a.pending >= settleBytes || a.pending <= -settleBytes {
		a.Settle()
	}
}

// Settle brings the budget up to date.
func (a *Account) Settle() {
	a.budget.Add(a.pending)
	a.pending = 0
}

// Accounts are a worker's accounts with the budgets of [Shared].
type Accounts struct{ Retained, Uncommitted, Unapplied Account }

// Accounts returns a new worker's.
func (s *Shared) Accounts() Accounts {
	return Accounts{s.Retained.Account(), s.Uncommitted.Account(), s.Unapplied.Account()}
}

// Settle brings the budgets up to date.
func (a *Accounts) Settle() {
	a.Retained.Settle()
	a.Uncommitted.Settle()
	a.Unapplied.Settle()
}
