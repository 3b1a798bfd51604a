package redis

import (
	"math"

	"github.com/rafthost/raft-host/kv/ops"
)

// A plan collects operations. A planner that fails has added none.
type plan struct{ ops []ops.Op }

func (p *plan) add(o ops.Op) { p.ops = append(p.ops, o) }

// A reply answers a command from the results of its operations, and the time at
// which they ran.
type reply struct {
	write func(w *writer, results []ops.Result, now int64)
	// nested says that write reports the results that failed.
	nested bool
}

func constant(write func(*writer)) reply {
	return reply{write: func(w *writer, _ []ops.Result, _ int64) { write(w) }}
}

func fromLast(write func(*writer, *ops.Result)) reply {
	return reply{write: func(w *writer, results []ops.Result, _ int64) { write(w, &results[len(results)-1]) }}
}

func writeValue(w *writer, r *ops.Result) {
	if r.Found {
		w.bulk(r.Value)
	} else {
		w.null()
	}
}

var (
	okay      = constant((*writer).ok)
	value     = fromLast(writeValue)
	substring = fromLast(func(w *writer, r *ops.Result) { w.bulk(r.Value) })
	number    = fromLast(func(w *writer, r *ops.Result) { w.integer(r.N) })
	changed   = fromLast(func(w *writer, r *ops.Result) { w.flag(r.Changed) })

	okayIfChanged = fromLast(func(w *writer, r *ops.Result) {
		if r.Changed {
			w.ok()
		} else {
			w.null()
		}
	})
	typeName = fromLast(func(w *writer, r *ops.Result) {
		if r.Found {
			w.status("string")
		} else {
			w.status("none")
		}
	})
	values = reply{write: func(w *writer, results []ops.Result, _ int64) {
		w.array(len(results))
		for i := range results {
			writeValue(w, &results[i])
		}
	}}
	countFound = reply{write: func(w *writer, results []ops.Result, _ int64) {
		var n int64
		for i := range results {
			if results[i].Found {
				n++
			}
		}
		w.integer(n)
	}}
)

// each plans one operation for every argument.
func each(kind ops.Kind, r reply) planner {
	return func(p *plan, args [][]byte) (reply, error) {
		for _, key := range args[1:] {
			p.add(ops.Op{Kind: kind, Key: key})
		}
		return r, nil
	}
}

// fixed plans an operation that lacks only its key.
func fixed(template ops.Op, r reply) planner {
	return func(p *plan, args [][]byte) (reply, error) {
		o := template
		o.Key = args[1]
		p.add(o)
		return r, nil
	}
}

// withValue plans an operation that lacks its key and its value.
func withValue(template ops.Op, r reply) planner {
	return func(p *plan, args [][]byte) (reply, error) {
		o := template
		o.Key, o.Value = args[1], args[2]
		p.add(o)
		return r, nil
	}
}

func set(p *plan, args [][]byte) (reply, error) {
	o := ops.Op{Kind: ops.Put, Key: args[1], Value: args[2]}
	var life lifetime
	for rest := args[3:]; len(rest) > 0; {
		used := 1
		switch {
		case is(rest[0], "NX") && o.If != ops.IfPresent:
			o.If = ops.IfAbsent
		case is(rest[0], "XX") && o.If != ops.IfAbsent:
			o.If = ops.IfPresent
		case is(rest[0], "GET"):
			o.Return = true
		default:
			if used = life.parse(rest, "KEEPTTL"); used == 0 {
				return reply{}, errSyntax
			}
		}
		rest = rest[used:]
	}
	var err error
	if o.Expiry, err = life.expiry(args[0], ops.Keep); err != nil {
		return reply{}, err
	}
	if p.add(o); o.Return {
		return value, nil
	}
	return okayIfChanged, nil
}

func setExpiring(u unit) planner {
	return func(p *plan, args [][]byte) (reply, error) {
		expiry, err := u.future(args[0], args[2])
		if err == nil {
			p.add(ops.Op{Kind: ops.Put, Key: args[1], Value: args[3], Expiry: expiry})
		}
		return okay, err
	}
}

func getEx(p *plan, args [][]byte) (reply, error) {
	var life lifetime
	for rest := args[2:]; len(rest) > 0; {
		used := life.parse(rest, "PERSIST")
		if used == 0 {
			return reply{}, errSyntax
		}
		rest = rest[used:]
	}
	expiry, err := life.expiry(args[0], ops.Never)
	switch {
	case err != nil: // Redis looks for the key before it looks at the time.
		p.add(ops.Op{Kind: ops.Stat, Key: args[1]})
		return fromLast(func(w *writer, r *ops.Result) {
			if r.Found {
				w.fail(err)
			} else {
				w.null()
			}
		}), nil
	case len(args) == 2:
		p.add(ops.Op{Kind: ops.Get, Key: args[1]})
	default:
		p.add(ops.Op{Kind: ops.Expire, Key: args[1], Expiry: expiry, Return: true})
	}
	return value, nil
}

func mset(p *plan, args [][]byte) (reply, error) {
	if len(args)%2 == 0 {
		return reply{}, wrongArity("mset")
	}
	for i := 1; i < len(args); i += 2 {
		p.add(ops.Op{Kind: ops.Put, Key: args[i], Value: args[i+1]})
	}
	return okay, nil
}

// msetNX uses a chain, since a guard would refuse the other commands of a MULTI.
func msetNX(p *plan, args [][]byte) (reply, error) {
	if len(args)%2 == 0 {
		return reply{}, wrongArity("msetnx")
	}
	p.add(ops.Op{Kind: ops.Stat, Key: args[1], If: ops.IfAbsent})
	for i := 3; i < len(args); i += 2 {
		p.add(ops.Op{Kind: ops.Stat, Key: args[i], If: ops.IfAbsent | ops.IfChained})
	}
	for i := 1; i < len(args); i += 2 {
		p.add(ops.Op{Kind: ops.Put, Key: args[i], Value: args[i+1], If: ops.IfChained})
	}
	return changed, nil
}

func incrementBy(sign int64) planner {
	return func(p *plan, args [][]byte) (reply, error) {
		n, ok := parseInt(args[2])
		switch {
		case !ok:
			return reply{}, errNotInteger
		case sign < 0 && n == math.MinInt64:
			return reply{}, replyError("ERR decrement would overflow")
		}
		p.add(ops.Op{Kind: ops.Increment, Key: args[1], N: sign * n})
		return number, nil
	}
}

func getRange(p *plan, args [][]byte) (reply, error) {
	start, startOK := parseInt(args[2])
	end, endOK := parseInt(args[3])
	if !startOK || !endOK {
		return reply{}, errNotInteger
	}
	p.add(ops.Op{Kind: ops.GetRange, Key: args[1], N: start, End: end})
	return substring, nil
}

func setRange(p *plan, args [][]byte) (reply, error) {
	offset, ok := parseInt(args[2])
	switch {
	case !ok:
		return reply{}, errNotInteger
	case offset < 0:
		return reply{}, replyError("ERR offset is out of range")
	}
	p.add(ops.Op{Kind: ops.SetRange, Key: args[1], N: offset, Value: args[3]})
	return number, nil
}
