package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"time"

	"github.com/rafthost/raft-host/shard"
)

const (
	requestTimeout = 10 * time.Second
	maxBodyBytes   = 4096
	maxAmount      = 1_000_000_000
)

var (
	validName  = regexp.MustCompile(`^[\w-]{1,64}$`)
	errInvalid = errors.New("invalid request")
)

func checkNames(names ...string) error {
	for _, name := range names {
		if !validName.MatchString(name) {
			return fmt.Errorf("%w: an id or an account is 1 to 64 letters, digits, '_' or '-', not %q", errInvalid, name)
		}
	}
	return nil
}

func (t transfer) check() error {
	if t.Amount < 1 || t.Amount > maxAmount {
		return fmt.Errorf("%w: an amount is from 1 to %d", errInvalid, maxAmount)
	}
	if t.From == "" {
		return checkNames(t.ID, t.To)
	}
	if t.From == t.To {
		return fmt.Errorf("%w: a transfer needs two accounts", errInvalid)
	}
	return checkNames(t.ID, t.From, t.To)
}

func (b *bank) handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST /transfers", endpoint(func(r *http.Request) (t transfer, err error) {
		if err := readJSON(r, &t); err != nil {
			return t, err
		}
		if err := t.check(); err != nil {
			return t, err
		}
		return t, b.transfer(r.Context(), t)
	}))
	mux.Handle("GET /accounts/{name}", endpoint(func(r *http.Request) (int64, error) {
		if err := checkNames(r.PathValue("name")); err != nil {
			return 0, err
		}
		return b.balance(r.Context(), r.PathValue("name"))
	}))
	mux.Handle("GET /total", endpoint(func(r *http.Request) (int64, error) { return b.total(r.Context()) }))
	mux.Handle("POST /accounts/{name}/move", endpoint(func(r *http.Request) (hosts []string, err error) {
		if err := readJSON(r, &hosts); err != nil {
			return nil, err
		}
		return hosts, b.move(r.Context(), r.PathValue("name"), hosts)
	}))
	return http.NewCrossOriginProtection().Handler(http.MaxBytesHandler(mux, maxBodyBytes))
}

func readJSON[T any](r *http.Request, v *T) error {
	decoder := json.NewDecoder(r.Body)
	decoder.DisallowUnknownFields() // a misspelt "from" would make a deposit
	if err := decoder.Decode(v); err != nil {
		return fmt.Errorf("%w: %w", errInvalid, err)
	}
	return nil
}

func endpoint[T any](serve func(*http.Request) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), requestTimeout)
		defer cancel()
		reply, err := serve(r.WithContext(ctx))
		switch {
		case err == nil:
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(reply) // a client that has gone will retry
		case errors.Is(err, errInvalid), errors.Is(err, shard.ErrUnknownHost), errors.Is(err, shard.ErrNoVoters), errors.Is(err, shard.ErrInvalidChange):
			http.Error(w, err.Error(), http.StatusBadRequest)
		case errors.Is(err, errRefused), errors.Is(err, errReused):
			http.Error(w, err.Error(), http.StatusConflict)
		default:
			http.Error(w, "send the same request again: "+err.Error(), http.StatusServiceUnavailable)
		}
	}
}
