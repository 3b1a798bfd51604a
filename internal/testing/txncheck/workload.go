// Package txncheck makes transactions on several slots, and checks that what they saw is strictly
// serializable. The simulator and the campaign share it.
//
// Some transactions append their own number to lists, and read lists. A list shows the order of its
// writers, so the order of all transactions can be checked with no search. Others move money between
// the accounts of a bank, which always come to zero, or pass one token between some keys.
package txncheck

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// Prefix is what all the keys start with.
const Prefix = "txn/"

const (
	accounts, tokenKeys, liveLists = 5, 3, 4
	// New lists take the place of the old after so many transactions, so that they stay short.
	txnsPerList = 300
)

// A Do runs a transaction. It may retry it under one ID.
type Do func(ops.Txn) (ops.Outcome, error)

// A History is safe for concurrent use. The zero value is empty.
type History struct {
	mu    sync.Mutex
	clock int
	txns  []*txn
	// violation is the first fault that one transaction showed by itself.
	violation error
	// hasToken is set once the token is known to have been made.
	hasToken bool
}

// A txn is a transaction on lists. Its number is its place in the history.
type txn struct {
	began, ended int
	// failed means that it certainly had no effect, and unknown that it may have one at any time.
	failed, unknown bool
	appends         []string
	// reads has the lists as they were before its own appends.
	reads map[string]string
}

func account(i int) []byte  { return fmt.Append(nil, Prefix, "account/", i) }
func tokenKey(i int) []byte { return fmt.Append(nil, Prefix, "token/", i) }

// TwoAccounts returns different keys, between which anybody may move money.
func TwoAccounts(r *rand.Rand) [2][]byte {
	pair := r.Perm(accounts)
	return [2][]byte{account(pair[0]), account(pair[1])}
}

func listKey(number, i int) string { return fmt.Sprint(Prefix, "list/", number/txnsPerList, "/", i) }

func (h *History) begin() (t *txn, number int, hasToken bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.clock++
	t = &txn{began: h.clock, unknown: true}
	h.txns = append(h.txns, t)
	return t, len(h.txns) - 1, h.hasToken
}

func (h *History) end(t *txn, appends []string, reads map[string]string, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.clock++
	t.ended, t.appends, t.unknown = h.clock, appends, errors.Is(err, shard.ErrOutcomeUnknown)
	if t.failed = err != nil && !t.unknown; err == nil {
		t.reads = reads
	}
}

func (h *History) failf(format string, args ...any) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.violation == nil {
		h.violation = fmt.Errorf(format, args...)
	}
}

// Step runs one random transaction, and returns its error.
func (h *History) Step(r *rand.Rand, do Do) error {
	switch n := r.IntN(10); {
	case n < 6:
		return h.useLists(r, do)
	case n < 7:
		return transferInTurn(r, do)
	case n < 8:
		pair, amount := TwoAccounts(r), 1+r.Int64N(100)
		_, err := do(ops.Txn{Ops: []ops.Op{{Kind: ops.Increment, Key: pair[0], N: -amount}, {Kind: ops.Increment, Key: pair[1], N: amount}}})
		return err
	case n < 9:
		return h.passToken(r, do)
	}
	return h.readAll(do, false)
}

// transferInTurn reads two accounts and then writes them, unless it leaves its turn unused.
func transferInTurn(r *rand.Rand, do Do) error {
	pair, amount := TwoAccounts(r), 1+r.IntN(100)
	read := ops.Txn{Ops: []ops.Op{{Kind: ops.Get, Key: pair[0]}, {Kind: ops.Get, Key: pair[1]}}, Consistency: ops.InTurn}
	found, err := do(read)
	if err != nil || r.IntN(16) == 0 {
		return err
	}
	write := ops.Txn{Turn: found.Turn}
	for i, result := range found.Results {
		balance, _ := strconv.Atoi(string(result.Value)) // an absent key is zero
		write.Guards = append(write.Guards, ops.Guard{Key: read.Ops[i].Key, N: result.Version})
		write.Ops = append(write.Ops, ops.Op{Kind: ops.Put, Key: read.Ops[i].Key, Value: fmt.Append(nil, balance+(2*i-1)*amount)})
	}
	if _, err = do(write); errors.Is(err, ops.ErrGuard) {
		return nil
	}
	return err
}

func (h *History) useLists(r *rand.Rand, do Do) error {
	t, number, _ := h.begin()
	request, writes := ops.Txn{}, r.IntN(3) > 0
	var appends []string
	for _, i := range r.Perm(liveLists)[:1+r.IntN(3)] {
		o := ops.Op{Kind: ops.Get, Key: []byte(listKey(number, i))}
		if writes && r.IntN(4) > 0 {
			o.Kind, o.Value, o.Return, appends = ops.Append, fmt.Append(nil, number, " "), true, append(appends, string(o.Key))
			if r.IntN(8) == 0 { // a chain always holds here, but takes two rounds
				o.If = ops.IfChained
			}
		}
		request.Ops = append(request.Ops, o)
	}
	if appends == nil && r.IntN(4) == 0 {
		request.Consistency = ops.Ordered
	}
	outcome, err := do(request)
	h.end(t, appends, valuesOf(request, outcome), err)
	return err
}

func valuesOf(request ops.Txn, outcome ops.Outcome) map[string]string {
	values := map[string]string{}
	for i, r := range outcome.Results {
		values[string(request.Ops[i].Key)] = string(r.Value)
	}
	return values
}

// passToken renames a key, if that has the token. Until there is one, it makes it.
func (h *History) passToken(r *rand.Rand, do Do) error {
	pair := r.Perm(tokenKeys)
	from, to := tokenKey(pair[0]), tokenKey(pair[1])
	request := ops.Txn{Ops: []ops.Op{
		{Kind: ops.Stat, Key: from, If: ops.IfPresent}, {Kind: ops.Copy, Key: to, Value: from, If: ops.IfChained}, {Kind: ops.Delete, Key: from, If: ops.IfChained},
	}}
	h.mu.Lock()
	if !h.hasToken {
		request = ops.Txn{Ops: []ops.Op{{Kind: ops.Put, Key: to, Value: []byte("1")}}}
		for i := range tokenKeys {
			request.Guards = append(request.Guards, ops.Guard{Key: tokenKey(i)})
		}
	}
	h.mu.Unlock()
	_, err := do(request)
	if errors.Is(err, ops.ErrGuard) {
		err = nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.hasToken = h.hasToken || err == nil
	return err
}

// readAll reads the bank, the token and the present lists, or all that there have been.
func (h *History) readAll(do Do, everyList bool) error {
	return h.observe(everyList, func(keys []string) (map[string]string, error) {
		var request ops.Txn
		for _, key := range keys {
			request.Ops = append(request.Ops, ops.Op{Kind: ops.Get, Key: []byte(key)})
		}
		outcome, err := do(request)
		return valuesOf(request, outcome), err
	})
}

// Observe checks anything that claims to show the keys at one instant during its call, such as a backup.
func (h *History) Observe(read func() (values map[string]string, _ error)) error {
	return h.observe(true, func([]string) (map[string]string, error) { return read() })
}

func (h *History) observe(everyList bool, read func(keys []string) (map[string]string, error)) error {
	t, number, hadToken := h.begin()
	var keys []string
	for n := number / txnsPerList * txnsPerList; n >= 0 && (everyList || keys == nil); n -= txnsPerList {
		for i := range liveLists {
			keys = append(keys, listKey(n, i))
		}
	}
	lists := len(keys)
	for i := range accounts {
		keys = append(keys, string(account(i)))
	}
	for i := range tokenKeys {
		keys = append(keys, string(tokenKey(i)))
	}
	values, err := read(keys)
	reads := map[string]string{}
	var money, tokens int
	for i, key := range keys {
		n, _ := strconv.Atoi(values[key]) // an absent key is zero
		switch {
		case i < lists:
			reads[key] = values[key]
		case strings.Contains(key, "account"):
			money += n
		default:
			tokens += n
		}
	}
	if h.end(t, nil, reads, err); err == nil && (money != 0 || tokens > 1 || hadToken && tokens == 0) {
		h.failf("transaction %d finds %d in the bank, and %d tokens", number, money, tokens)
	}
	return err
}

// ReadLast must succeed, after the last Step, for Check to notice every lost write.
func (h *History) ReadLast(do Do) error { return h.readAll(do, true) }
