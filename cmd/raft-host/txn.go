package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// A txnText is a transaction as a person types it.
type txnText struct {
	If   []guardText `json:"if"`
	Then []opText    `json:"then"`
}

type keyText struct {
	Key       *string `json:"key"`
	KeyBase64 *[]byte `json:"key_base64"`
}

type guardText struct {
	keyText
	Version *uint64 `json:"version"`
	Exists  *bool   `json:"exists"`
}

type opText struct {
	keyText
	Op          string  `json:"op"`
	Value       *string `json:"value"`
	ValueBase64 *[]byte `json:"value_base64"`
	From        *string `json:"from"`
	FromBase64  *[]byte `json:"from_base64"`
	By          *int64  `json:"by"`
	TTL         *string `json:"ttl"`
}

var opKinds = map[string]ops.Kind{
	"get": ops.Get, "put": ops.Put, "del": ops.Delete, "delete": ops.Delete, "incr": ops.Increment, "append": ops.Append, "expire": ops.Expire, "copy": ops.Copy,
}

// A resultText is one line of the output.
type resultText struct {
	Op string `json:"op"`
	record
	// Found is left out for a put, which does not look.
	Found *bool `json:"found,omitempty"`
}

func txnCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "txn [FILE]",
		Short: "Run one transaction on any keys, from JSON",
		Long: `Run one transaction on any keys, from JSON in FILE or on standard input:

  {"if":   [{"key": "alice", "version": 7}, {"key": "bob", "exists": true}],
   "then": [{"op": "incr", "key": "alice", "by": -30},
            {"op": "incr", "key": "bob", "by": 30},
            {"op": "put", "key": "last", "value": "alice to bob", "ttl": "1h"}]}

The operations are get, put, del, incr, append, expire (with "ttl", or "never")
and copy (with "from"). They run in order, at one instant, if every condition
holds. Each prints a line of JSON. If a condition or an operation fails, nothing
is changed and the exit status is 1. With no conditions, the list alone will do.`,
		Args: cobra.MaximumNArgs(1),
	}
	return withStore(cmd, func(ctx context.Context, s *client.Client, args []string) error {
		in, err := openInput(cmd, args)
		if err != nil {
			return err
		}
		defer in.Close()
		text, err := readTxn(in)
		if err != nil {
			return err
		}
		txn, err := text.txn()
		if err != nil {
			return err
		}
		outcome, err := s.Do(ctx, txn)
		if guard, ok := errors.AsType[*ops.GuardError](err); ok && guard.Guard < len(txn.Guards) {
			return fmt.Errorf("condition %d, on %w", guard.Guard+1, aboutKey(string(txn.Guards[guard.Guard].Key), err))
		} else if errors.Is(err, ops.ErrCrossSlot) && !strings.Contains(err.Error(), "upgrade finish") { // from a host of the first release
			return fmt.Errorf("%w, or else %w", err, shard.ErrNeedsUpgrade)
		} else if err != nil {
			return err
		}
		lines := cmdline.JSONLines(cmd.OutOrStdout())
		for i := range outcome.Results {
			err = errors.Join(err, lines.Encode(describeResult(text.Then[i].Op, &txn.Ops[i], &outcome.Results[i])))
		}
		return err
	})
}

func describeResult(name string, o *ops.Op, r *ops.Result) resultText {
	e := ops.Entry{Key: o.Key, Value: r.Value, Version: r.Version, Expires: r.Expires}
	if o.Kind == ops.Increment {
		e.Value = fmt.Append(nil, r.N)
	}
	text := resultText{Op: name, record: newRecord(e, o.Kind == ops.Increment || o.Kind == ops.Get && r.Found), Found: &r.Found}
	switch o.Kind {
	case ops.Put:
		text.Found = nil
	case ops.Copy:
		text.Found = &r.Changed // the source
	default:
	}
	return text
}

func readTxn(in io.Reader) (t txnText, err error) {
	const limit = 6 * apiconv.MaxRequestBytes // with every byte escaped
	data, err := io.ReadAll(io.LimitReader(in, limit+1))
	data = bytes.TrimSpace(bytes.TrimPrefix(data, []byte("\uFEFF")))
	switch {
	case err != nil:
		return t, err
	case len(data) > limit-len("\uFEFF\r\n"):
		return t, ops.ErrTxnTooLarge
	case len(data) == 0:
		return t, errors.New("the input is empty: 'raft-host txn --help' shows a transaction")
	case !utf8.Valid(data) || hasLoneSurrogate(data):
		return t, errors.New("the text is not valid Unicode: save the file as UTF-8, and use key_base64 or value_base64 for other bytes")
	}
	dec := json.NewDecoder(bytes.NewReader(data))
	dec.DisallowUnknownFields()
	if data[0] == '[' {
		err = dec.Decode(&t.Then)
	} else {
		err = dec.Decode(&t)
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" {
		return t, fmt.Errorf("line %d: %q cannot be the JSON %s", 1+bytes.Count(data[:wrong.Offset], []byte("\n")), wrong.Field, wrong.Value)
	} else if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return t, fmt.Errorf("line %d: %w", 1+bytes.Count(data[:syntax.Offset], []byte("\n")), err)
	} else if err != nil {
		return t, fmt.Errorf(`want {"if":[…],"then":[…]}, as 'raft-host txn --help' shows: %w`, err)
	}
	if _, err := dec.Token(); err != io.EOF {
		return t, errors.New("something follows the transaction: give one at a time")
	}
	return t, nil
}

func (t txnText) txn() (txn ops.Txn, err error) {
	for i, text := range t.If {
		g, err := text.guard()
		if err != nil {
			return txn, fmt.Errorf("condition %d: %w", i+1, err)
		}
		txn.Guards = append(txn.Guards, g)
	}
	for i, text := range t.Then {
		o, err := text.op()
		if err != nil {
			return txn, fmt.Errorf("operation %d: %w", i+1, err)
		}
		txn.Ops = append(txn.Ops, o)
	}
	return txn, nil
}

func (t guardText) guard() (g ops.Guard, err error) {
	switch g.Key, err = oneOf("key", t.Key, t.KeyBase64); {
	case err != nil:
	case (t.Version == nil) == (t.Exists == nil):
		err = errors.New(`give either "version" or "exists"`)
	case t.Version != nil:
		g.N = *t.Version
	case *t.Exists:
		g.Test = ops.Exists
	}
	return g, err
}

// op refuses a field that the operation would ignore.
func (t opText) op() (o ops.Op, err error) {
	o.Kind = opKinds[t.Op]
	hasValue, hasTTL := o.Kind == ops.Put || o.Kind == ops.Append, o.Kind == ops.Put || o.Kind == ops.Expire
	switch {
	case o.Kind == 0:
		return o, fmt.Errorf(`"op" must be get, put, del, incr, append, expire or copy, not %.40q`, t.Op)
	case !hasValue && (t.Value != nil || t.ValueBase64 != nil):
		return o, fmt.Errorf(`%s takes no "value"`, t.Op)
	case o.Kind != ops.Copy && (t.From != nil || t.FromBase64 != nil):
		return o, fmt.Errorf(`%s takes no "from"`, t.Op)
	case o.Kind != ops.Increment && t.By != nil:
		return o, fmt.Errorf(`%s takes no "by"`, t.Op)
	case !hasTTL && t.TTL != nil:
		return o, fmt.Errorf(`%s takes no "ttl"`, t.Op)
	case o.Kind == ops.Expire && t.TTL == nil:
		return o, errors.New(`expire needs a "ttl", such as "90s" or "never"`)
	}
	if o.Key, err = oneOf("key", t.Key, t.KeyBase64); err != nil {
		return o, err
	}
	if t.TTL != nil && *t.TTL != "never" {
		ttl, err := time.ParseDuration(*t.TTL)
		if err != nil || ttl < time.Millisecond {
			return o, fmt.Errorf(`"ttl" must be at least 1ms, and written like "90s", not %.40q`, *t.TTL)
		}
		o.Expiry = ops.After(ttl)
	}
	switch {
	case hasValue:
		o.Value, err = oneOf("value", t.Value, t.ValueBase64)
	case o.Kind == ops.Copy:
		o.Value, err = oneOf("from", t.From, t.FromBase64)
	case t.By != nil:
		o.N = *t.By
	case o.Kind == ops.Increment:
		o.N = 1
	}
	return o, err
}
