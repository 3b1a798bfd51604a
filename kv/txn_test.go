package kv

import (
	"errors"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

func TestOperations(t *testing.T) {
	type (
		op     = ops.Op
		result = ops.Result
	)
	b := func(s string) []byte { return []byte(s) }
	// Each case starts at time 1000 with its key absent, or at version 1.
	absent, plain, expiring := op{}, put("", "hello"), putUntil("", "hello", 5000)
	unchanged := result{Found: true, Version: 1, N: 5}
	unchangedExpiring := result{Found: true, Version: 1, N: 5, Expires: 5000}
	changed := func(n, expires int64) result {
		return result{Found: true, Changed: true, Version: 2, N: n, Expires: expires}
	}
	with := func(r result, value string) result { r.Value = b(value); return r }
	for name, c := range map[string]struct {
		before, op op
		want       result
		after      string
	}{
		"get absent":           {absent, op{Kind: ops.Get}, result{}, ""},
		"get":                  {expiring, op{Kind: ops.Get}, with(unchangedExpiring, "hello"), "hello"},
		"stat":                 {plain, op{Kind: ops.Stat}, unchanged, "hello"},
		"put drops the expiry": {expiring, put("", "x"), result{Changed: true, Version: 2, N: 1}, "x"},
		"put keeps the expiry": {expiring, op{Kind: ops.Put, Value: b("x"), Expiry: ops.Expiry{Mode: ops.Keep}}, changed(1, 5000), "x"},
		"put relative":         {plain, op{Kind: ops.Put, Value: b("x"), Expiry: ops.Expiry{Mode: ops.Relative, Millis: 7}}, changed(1, 1007), "x"},
		"put expired":          {plain, putUntil("", "x", 1000), result{Found: true, Changed: true}, ""},
		"put expiry overflows": {plain, op{Kind: ops.Put, Expiry: ops.Expiry{Mode: ops.Relative, Millis: math.MaxInt64}}, result{Err: ops.ErrInvalidExpiry}, "hello"},
		"put if absent, old":   {plain, op{Kind: ops.Put, If: ops.IfAbsent, Return: true}, with(unchanged, "hello"), "hello"},
		"put if present":       {absent, op{Kind: ops.Put, If: ops.IfPresent}, result{}, ""},
		"swap":                 {plain, op{Kind: ops.Put, Value: b("x"), Return: true}, with(changed(1, 0), "hello"), "x"},
		"take":                 {plain, op{Kind: ops.Delete, Return: true}, result{Found: true, Changed: true, Value: b("hello")}, ""},
		"delete absent":        {absent, op{Kind: ops.Delete}, result{}, ""},
		"increment absent":     {absent, op{Kind: ops.Increment, N: -3}, result{Changed: true, Version: 1, N: -3}, "-3"},
		"increment":            {putUntil("", "9", 5000), op{Kind: ops.Increment, N: 1}, changed(10, 5000), "10"},
		"increment to least":   {put("", "0"), op{Kind: ops.Increment, N: math.MinInt64}, changed(math.MinInt64, 0), "-9223372036854775808"},
		"overflow":             {put("", "1"), op{Kind: ops.Increment, N: math.MaxInt64}, result{Err: ops.ErrOverflow}, "1"},
		"underflow":            {put("", "-1"), op{Kind: ops.Increment, N: math.MinInt64}, result{Err: ops.ErrOverflow}, "-1"},
		"append":               {expiring, op{Kind: ops.Append, Value: b("!")}, changed(6, 5000), "hello!"},
		"append nothing":       {absent, op{Kind: ops.Append}, result{Changed: true, Version: 1}, ""},
		"set range":            {plain, op{Kind: ops.SetRange, N: 1, Value: b("a")}, changed(5, 0), "hallo"},
		"set range past end":   {plain, op{Kind: ops.SetRange, N: 6, Value: b("a")}, changed(7, 0), "hello\x00a"},
		"set range nothing":    {absent, op{Kind: ops.SetRange, N: 9}, result{}, ""},
		"set range too far":    {plain, op{Kind: ops.SetRange, N: math.MaxInt64, Value: b("a")}, result{Err: ops.ErrValueTooLarge}, "hello"},
		"get range":            {plain, op{Kind: ops.GetRange, N: 1, End: -2}, with(unchanged, "ell"), "hello"},
		"get range wide":       {plain, op{Kind: ops.GetRange, N: math.MinInt64, End: math.MaxInt64}, with(unchanged, "hello"), "hello"},
		"get range backwards":  {plain, op{Kind: ops.GetRange, N: -7, End: -9}, unchanged, "hello"},
		"expire":               {plain, op{Kind: ops.Expire, Expiry: at(2000), Return: true}, with(changed(5, 2000), "hello"), "hello"},
		"expire absent":        {absent, op{Kind: ops.Expire, Expiry: at(2000)}, result{}, ""},
		"expire at the epoch":  {plain, op{Kind: ops.Expire, Expiry: at(0)}, result{Found: true, Changed: true}, ""},
		"later than never":     {plain, op{Kind: ops.Expire, Expiry: at(2000), If: ops.IfLater}, unchanged, "hello"},
		"earlier than never":   {plain, op{Kind: ops.Expire, Expiry: at(2000), If: ops.IfEarlier}, changed(5, 2000), "hello"},
		"later":                {expiring, op{Kind: ops.Expire, Expiry: at(5001), If: ops.IfLater | ops.IfExpiry}, changed(5, 5001), "hello"},
		"equal is not earlier": {expiring, op{Kind: ops.Expire, Expiry: at(5000), If: ops.IfEarlier}, unchangedExpiring, "hello"},
		"only a first expiry":  {expiring, op{Kind: ops.Expire, Expiry: at(2000), If: ops.IfNoExpiry}, unchangedExpiring, "hello"},
		"persist":              {expiring, op{Kind: ops.Expire}, changed(5, 0), "hello"},
		"set a bit":            {expiring, op{Kind: ops.SetBit, N: 7}, changed(0, 5000), "iello"},
		"set a set bit":        {plain, op{Kind: ops.SetBit, N: 1}, result{Found: true, Version: 1, N: 1}, "hello"},
		"clear a bit":          {plain, op{Kind: ops.ClearBit, N: 2}, changed(1, 0), "Hello"},
		"clear a bit past end": {plain, op{Kind: ops.ClearBit, N: 40}, changed(0, 0), "hello\x00"},
		"add a float":          {putUntil("", "1", 5000), op{Kind: ops.IncrementFloat, Value: b(".5")}, with(changed(3, 5000), "1.5"), "1.5"},
		"persist again":        {plain, op{Kind: ops.Expire}, unchanged, "hello"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newReplica(t)
			if c.before.Kind != 0 {
				r.do(c.before)
			}
			got := r.do(c.op)
			if len(got.Value) == 0 {
				got.Value = nil
			}
			if !reflect.DeepEqual(got, c.want) {
				t.Errorf("got %+v, want %+v", got, c.want)
			}
			if after := r.do(on(ops.Get, "")).Value; string(after) != c.after {
				t.Errorf("the value is now %q, want %q", after, c.after)
			}
		})
	}
}

func TestOnlyShortestDecimalsAreIntegers(t *testing.T) {
	r := newReplica(t)
	for _, value := range []string{"", " 1", "1 ", "+1", "01", "-0", "1.0", "0x1", "1_0", "9223372036854775808"} {
		r.do(put("n", value))
		if got := r.do(on(ops.Increment, "n")); got.Err != ops.ErrNotInteger {
			t.Errorf("incrementing %q gave %+v", value, got)
		}
	}
}

func TestRefusedTransactionChangesNothing(t *testing.T) {
	r := newReplica(t)
	version := r.do(put("{t}big", strings.Repeat("x", ops.MaxValueBytes))).Version
	before := r.image()
	write, big := put("{t}a", "1"), []byte("{t}big")
	for _, c := range []struct {
		txn  ops.Txn
		want error
	}{
		{ops.Txn{Ops: []ops.Op{write, {Kind: ops.Increment, Key: big}}}, ops.ErrNotInteger},
		{ops.Txn{Ops: []ops.Op{write, {Kind: ops.Append, Key: big, Value: []byte("x")}}}, ops.ErrValueTooLarge},
		{ops.Txn{Ops: []ops.Op{write, {Kind: ops.Get, Key: big}, {Kind: ops.Get, Key: big}}, Partial: true}, ops.ErrTxnTooLarge},
		{ops.Txn{Ops: slices.Repeat([]ops.Op{{Kind: ops.SetRange, Key: big, Value: []byte("y")}}, 9)}, ops.ErrTxnTooLarge},
		{ops.Txn{Ops: []ops.Op{write}, Guards: []ops.Guard{{Key: write.Key, Test: ops.Exists}}}, ops.ErrGuard},
	} {
		if _, err := r.run(c.txn); !errors.Is(err, c.want) {
			t.Errorf("got %v, want %v", err, c.want)
		}
	}
	_, err := r.run(ops.Txn{Ops: []ops.Op{write}, Guards: []ops.Guard{{Key: write.Key}, {Key: big, N: version + 1}}})
	if got, _ := errors.AsType[*ops.GuardError](err); got == nil || *got != (ops.GuardError{Guard: 1, Version: version}) {
		t.Errorf("got %v, want the second guard to fail at version %d", err, version)
	}
	if !slices.Equal(r.image(), before) {
		t.Error("a refused transaction changed the state")
	}
}

func TestPartialTransactionGoesOnAndSeesItsOwnWrites(t *testing.T) {
	r := newReplica(t)
	results, err := r.run(ops.Txn{Partial: true, Ops: []ops.Op{
		put("k", "x"), on(ops.Increment, "k"), on(ops.Delete, "k"), {Kind: ops.Increment, Key: []byte("k"), N: 4}, on(ops.Get, "k"),
	}})
	must(t, err)
	if results[1].Err != ops.ErrNotInteger || !results[2].Found || string(results[4].Value) != "4" || results[4].Version != 3 {
		t.Errorf("got %+v", results)
	}
}

func TestWatchNoticesEveryChange(t *testing.T) {
	flush := func(r *replica) { r.command(allSlots.appendTo([]byte{typeFlush})) }
	for name, c := range map[string]struct {
		exists  bool
		between func(*replica)
		holds   bool
	}{
		"absent, untouched":     {false, func(r *replica) { r.do(put("{k}other", "")); r.do(on(ops.Delete, "{k}other")) }, true},
		"present, only read":    {true, func(r *replica) { r.do(on(ops.Get, "k")) }, true},
		"same value again":      {true, func(r *replica) { r.do(put("k", "v")) }, false},
		"expired":               {true, func(r *replica) { r.now = 9000 }, false},
		"created":               {false, func(r *replica) { r.do(put("k", "v")) }, false},
		"created, then deleted": {false, func(r *replica) { r.do(put("k", "v")); r.do(on(ops.Delete, "k")) }, false},
		"created, then flushed": {false, func(r *replica) { r.do(put("k", "v")); flush(r) }, false},
		"created, then swept": {false, func(r *replica) {
			r.do(putUntil("k", "v", 2000))
			r.now = 3000
			r.command([]byte{typeSweep})
		}, false},
	} {
		r := newReplica(t)
		if c.exists {
			r.do(putUntil("k", "v", 9000))
		}
		token := uint64(r.do(on(ops.Watch, "k")).N)
		c.between(r)
		_, err := r.run(ops.Txn{Guards: []ops.Guard{{Key: []byte("k"), Test: ops.Unchanged, N: token}}})
		if c.holds && err != nil || !c.holds && !errors.Is(err, ops.ErrGuard) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestOwnershipIsCheckedAtApplyAndAtRead(t *testing.T) {
	r := newReplica(t)
	r.span = span{0, ops.Slot([]byte("foo")) - 1, 2}
	if _, err := r.run(ops.Txn{Ops: []ops.Op{put("foo", "v")}}); !errors.Is(err, router.ErrWrongRange) {
		t.Errorf("a write got %v", err)
	}
	if _, err := r.read(view{}, on(ops.Get, "foo")); !errors.Is(err, router.ErrWrongRange) {
		t.Errorf("a read got %v", err)
	}
	for _, part := range []span{{0, 9, 1}, {0, ops.Slots - 1, 2}} {
		_, flushErr := replyOf(r.command(part.appendTo([]byte{typeFlush})), nil)
		_, scanErr := replyOf(r.Query((&listQuery{span: part}).encode(typeScan, view{})))
		_, countErr := replyOf(r.Query(appendBytes(part.appendTo(view{}.appendTo([]byte{typeCount})), nil)))
		for _, err := range []error{flushErr, scanErr, countErr} {
			if !errors.Is(err, router.ErrWrongRange) {
				t.Errorf("the span %v got %v", part, err)
			}
		}
	}
}

func TestAppendsToALargeValueStageItOnce(t *testing.T) {
	r := newReplica(t)
	r.do(put("k", strings.Repeat("x", 1<<20)))
	r.commit()
	for range 50 {
		r.do(ops.Op{Kind: ops.Append, Key: []byte("k"), Value: []byte("y")})
	}
	if size := r.writer().Len(); size > 1<<10 {
		t.Errorf("the batch has %d bytes", size)
	}
	results, err := r.read(view{}, on(ops.Stat, "k"))
	if err != nil || results[0].N != 1<<20+50 {
		t.Errorf("got %+v, %v", results, err)
	}
}

func TestSmallCommandsCannotStageWithoutLimit(t *testing.T) {
	r := newReplica(t)
	var commands []shard.Command
	add := func(index uint64, o ops.Op) {
		commands = append(commands, shard.Command{Index: index, Data: encodeTxn(&ops.Txn{Ops: []ops.Op{o}}, view{})})
	}
	grow := func(key byte) ops.Op {
		return ops.Op{Kind: ops.SetRange, Key: []byte{key}, N: ops.MaxValueBytes - 1, Value: []byte("x")}
	}
	for key := range byte(20) {
		add(1, grow(key))
	}
	add(1, grow(0))
	add(1, put("small", "v"))
	add(2, grow(19))
	must(t, r.Apply(commands))
	for i, c := range commands {
		if _, err := resultsOf(c.Result); errors.Is(err, ops.ErrOverloaded) != (i >= 16 && i < 20) {
			t.Errorf("command %d got %v", i, err)
		}
	}
	if staged := r.Staged() / ops.MaxValueBytes; staged != 17 {
		t.Errorf("%d values are staged", staged)
	}
}

func FuzzRequestsNeverPanic(f *testing.F) {
	f.Add(encodeTxn(&ops.Txn{Ops: []ops.Op{putUntil("k", "v", 9), on(ops.GetRange, "k")}}, view{}))
	f.Add((&listQuery{span: allSlots, limit: 3}).encode(typeScan, view{}))
	f.Add((&listQuery{span: allSlots, limit: 3, reverse: true}).encode(typeScanRange, view{}))
	f.Add((&countQuery{span: allSlots}).encode(typeCountRange, view{}))
	f.Add(allSlots.appendTo([]byte{typeFlush}))
	r := newReplica(f)
	f.Fuzz(func(t *testing.T, data []byte) {
		commands := []shard.Command{{Data: data}}
		if err := r.Apply(commands); err == nil && len(commands[0].Result) == 0 {
			t.Error("a command got no reply")
		}
		must(t, r.Commit(shard.Mark{}))
		if reply, err := r.Query(data); err == nil && len(reply) == 0 {
			t.Error("a query got no reply")
		}
	})
}

func TestAChainMakesWritesDependOnSeveralKeys(t *testing.T) {
	when := func(c ops.Condition, o ops.Op) ops.Op {
		o.If = c
		return o
	}
	for _, taken := range []string{"{t}a", "{t}b", "{t}other"} {
		r := newReplica(t)
		r.do(put(taken, "old"))
		results, err := r.run(ops.Txn{Ops: []ops.Op{
			when(ops.IfAbsent|ops.IfChained, on(ops.Stat, "{t}a")), when(ops.IfAbsent|ops.IfChained, on(ops.Stat, "{t}b")),
			when(ops.IfChained, put("{t}a", "new")), when(ops.IfChained, put("{t}b", "new")),
			put("{t}c", "new"), when(ops.IfChained, put("{t}d", "new")),
		}})
		must(t, err)
		free := taken == "{t}other"
		for i, want := range []bool{false, false, free, free, true, true} {
			if results[i].Changed != want {
				t.Errorf("with %s taken, operation %d changed its key: %v", taken, i, results[i].Changed)
			}
		}
	}
}
