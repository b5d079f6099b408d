-- Has the database note who wrote each event, and who held its run at that moment.
CREATE TABLE public.audit (key bigint, run text, seq bigint, epoch bigint, writer text, holder text);
CREATE FUNCTION public.note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO public.audit SELECT key, name, NEW.seq, epoch, current_setting('application_name'), (
        SELECT body::jsonb->'worker'->>'name' FROM ax.leases JOIN ax.servers ON server = servers.id WHERE run = runs.id
    ) FROM ax.runs WHERE key = NEW.run;
    RETURN NULL;
END $$;
CREATE TRIGGER note AFTER INSERT ON ax.events FOR EACH ROW EXECUTE FUNCTION public.note();
